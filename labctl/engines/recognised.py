"""Engines that labctl recognises behind --url, but cannot start."""

from collections.abc import Mapping
from typing import Any, ClassVar

from labctl.engines.engine import Engine
from labctl.engines.vllm.vllm_engine import Vllm
from labctl.serving import engine_metrics


class Nim(Engine):
    """NIM 1 uses vLLM's metric names without the prefix. NIM 2 shows the metrics of the vLLM inside it."""

    name, title = "nim", "NIM"
    names_itself = False
    wraps = Vllm
    version_paths, version_field = ("/v1/version",), "release"
    metrics_path, metric_prefix = "/v1/metrics", "num_requests_"
    metric_names = {
        "num_requests_waiting": "requests_waiting",
        "num_requests_running": "requests_running",
        "gpu_cache_usage_perc": "kv_cache_use",
    } | engine_metrics.latency_histograms("")


class Tgi(Engine):
    name, title = "tgi", "TGI"
    names_itself = False
    version_paths = ("/info",)
    metric_prefix = "tgi_"
    metric_names: ClassVar = {"tgi_queue_size": "requests_waiting", "tgi_batch_current_size": "requests_running"}

    def version_in(self, answer: Mapping[str, Any]) -> object:
        # Many other programs also have an /info with a version.
        return answer.get("version") if str(answer.get("router")).startswith("text-generation-router") else None
