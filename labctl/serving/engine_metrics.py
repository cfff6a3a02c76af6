"""Turns an engine's Prometheus page into readings under labctl's names. Each engine supplies its own names."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

# Histograms with one observation for each request. `metrics.engine_timings` says which clock each one uses.
_HISTOGRAMS = {
    "e2e_request_latency_seconds": "e2e",
    "time_to_first_token_seconds": "ttft",
    "request_time_per_output_token_seconds": "tpot",
    "request_queue_time_seconds": "queue",
    "request_prefill_time_seconds": "prefill",
    "request_decode_time_seconds": "decode",
}
_SHARES = ("kv_cache_use", "acceptance_rate")


def latency_histograms(prefix: str) -> dict[str, str]:
    """The names of the sum and the count of each latency histogram, for an engine that names them as vLLM does."""
    return {
        f"{prefix}{histogram}_{part}": f"engine_{name}_{suffix}"
        for histogram, name in _HISTOGRAMS.items()
        for part, suffix in (("sum", "sum_s"), ("count", "count"))
    }


def parse(
    page: str,
    names: Mapping[str, str],
    skip: Callable[[str, Mapping[str, str]], bool] = lambda name, labels: False,
    rank_labels: Collection[str] = (),
) -> dict[str, float]:
    """The readings that `names` lists, combined over the server's data parallel engines.

    Series that differ only in `rank_labels` are of processes that work on the same requests, so they count once.
    """
    from prometheus_client.parser import text_string_to_metric_families

    # Most of a page is histogram buckets, which would take far longer to parse than the wanted lines.
    wanted = [line for line in page.splitlines() if line.partition("{")[0].partition(" ")[0] in names]
    series: dict[str, dict[frozenset[tuple[str, str]], float]] = defaultdict(dict)
    for family in text_string_to_metric_families("\n".join(wanted)):
        for sample in family.samples:
            if math.isfinite(sample.value) and not skip(sample.name, sample.labels):
                engine = frozenset(label for label in sample.labels.items() if label[0] not in rank_labels)
                series[sample.name][engine] = max(sample.value, series[sample.name].get(engine, 0))
    values: dict[str, list[float]] = {}
    for name, our_name in names.items():
        if name in series:
            values.setdefault(our_name, list(series[name].values()))
    if "prefix_cache_queries" in values:  # An engine may list its counter of hits only after the first hit.
        values.setdefault("prefix_cache_hits", [0])
    return combine(values)


def combine(values: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """The readings of several engines as one. Shares are averaged, and the rest is added up."""
    return {name: math.fsum(each) / len(each) if name in _SHARES else sum(each) for name, each in values.items()}
