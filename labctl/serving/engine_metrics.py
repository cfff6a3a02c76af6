"""Turns the Prometheus page of vLLM, SGLang, llama.cpp, TGI or NIM into readings under labctl's names."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

_METRICS = {
    "vllm:num_requests_waiting": "requests_waiting",
    "vllm:num_requests_running": "requests_running",
    "vllm:kv_cache_usage_perc": "kv_cache_use",
    "vllm:prefix_cache_queries_total": "prefix_cache_queries",
    "vllm:prefix_cache_hits_total": "prefix_cache_hits",
    "vllm:num_preemptions_total": "preemptions",
    # Older releases have these names instead, and a few releases have both. The first name in this table wins.
    "vllm:gpu_cache_usage_perc": "kv_cache_use",
    "vllm:gpu_prefix_cache_queries_total": "prefix_cache_queries",
    "vllm:gpu_prefix_cache_hits_total": "prefix_cache_hits",
    "sglang:num_queue_reqs": "requests_waiting",
    "sglang:num_running_reqs": "requests_running",
    "sglang:token_usage": "kv_cache_use",
    "sglang:prompt_tokens_total": "prefix_cache_queries",
    "sglang:cached_tokens_total": "prefix_cache_hits",
    "sglang:num_retracted_requests_total": "preemptions",
    "llamacpp:requests_deferred": "requests_waiting",
    "llamacpp:requests_processing": "requests_running",
    "llamacpp:kv_cache_usage_ratio": "kv_cache_use",
    "llamacpp:prompt_tokens_total": "uncached_tokens",
    "llamacpp:prompt_tokens_cached_total": "prefix_cache_hits",
    "tgi_queue_size": "requests_waiting",
    "tgi_batch_current_size": "requests_running",
    # NIM 1 uses vLLM's names without the prefix.
    "num_requests_waiting": "requests_waiting",
    "num_requests_running": "requests_running",
    "gpu_cache_usage_perc": "kv_cache_use",
}
# Histograms with one observation for each request. `core.engine_timings` says which clock each one uses.
_HISTOGRAMS = {
    "e2e_request_latency_seconds": "e2e",
    "time_to_first_token_seconds": "ttft",
    "request_time_per_output_token_seconds": "tpot",
    "request_queue_time_seconds": "queue",
    "request_prefill_time_seconds": "prefill",
    "request_decode_time_seconds": "decode",
}
_TIMINGS = {
    f"{prefix}{histogram}_{part}": f"engine_{name}_{suffix}"
    for prefix in ("vllm:", "sglang:", "")
    for histogram, name in _HISTOGRAMS.items()
    for part, suffix in (("sum", "sum_s"), ("count", "count"))
}
# How the names on each engine's page begin.
_PREFIXES = {"vllm": "vllm:", "sglang": "sglang:", "llamacpp": "llamacpp:", "tgi": "tgi_", "nim": "num_requests_"}
# SGLang's processes that differ only in these labels work on the same requests, and each may report them.
_RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")


def parse_metrics(page: str) -> dict[str, float]:
    """The gauges and counters of a page, taken together over the server's data parallel engines."""
    readings = _parse(page, _METRICS)
    # llama.cpp counts the tokens that it computed, and only newer builds count the cached ones too.
    if (uncached := readings.pop("uncached_tokens", None)) is not None and "prefix_cache_hits" in readings:
        readings["prefix_cache_queries"] = uncached + readings["prefix_cache_hits"]
    if "prefix_cache_queries" in readings:  # SGLang lists its counter of hits only after the first hit.
        readings.setdefault("prefix_cache_hits", 0)
    return readings


def parse_timings(page: str) -> dict[str, float]:
    """The sum and the count of each latency histogram."""
    return _parse(page, _TIMINGS)


def engine_of(page: str) -> str | None:
    """Which engine's metrics the page has. A router's gauges do not count."""
    if is_router(page) and not parse_metrics(page):
        return None
    return next((engine for engine, prefix in _PREFIXES.items() if f"\n{prefix}" in f"\n{page}"), None)


def is_router(page: str) -> bool:
    """Whether it is the page of the router of vLLM's production stack."""
    return bool(re.search(r"^(router_cpu_usage_percent|vllm:healthy_pods_total)[{ ]", page, re.MULTILINE))


def combine(values: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """The readings of several engines as one: shares are averaged and the rest is added up."""
    return {name: fmean(each) if name == "kv_cache_use" else sum(each) for name, each in values.items()}


def _parse(page: str, names: Mapping[str, str]) -> dict[str, float]:
    from prometheus_client.parser import text_string_to_metric_families

    # Most of a page is histogram buckets, which would take far longer to parse than what is wanted.
    wanted = [line for line in page.splitlines() if line.partition("{")[0].partition(" ")[0] in names]
    series: dict[str, dict[frozenset[tuple[str, str]], float]] = defaultdict(dict)
    for family in text_string_to_metric_families("\n".join(wanted)):
        for sample in family.samples:
            if _is_wanted(sample.name, sample.labels) and math.isfinite(sample.value):
                engine = frozenset(label for label in sample.labels.items() if label[0] not in _RANK_LABELS)
                series[sample.name][engine] = max(sample.value, series[sample.name].get(engine, 0))
    values: dict[str, list[float]] = {}
    for name, ours in names.items():
        if name in series:
            values.setdefault(ours, list(series[name].values()))
    return combine(values)


def _is_wanted(name: str, labels: Mapping[str, str]) -> bool:
    # The router gives its own figures vLLM's names, with a label for the server in place of the model.
    if "server" in labels and "model_name" not in labels:
        return False
    # SGLang lists its two queues in total, with an empty priority, and again for each priority.
    return not (name in ("sglang:num_running_reqs", "sglang:num_queue_reqs") and labels.get("priority"))
