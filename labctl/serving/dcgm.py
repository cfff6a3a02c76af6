"""DCGM's readings of an engine's GPUs, from Prometheus."""

import json
from urllib.parse import urlencode

from labctl.serving.endpoint import Endpoint
from labctl.serving.telemetry_sampler import SCRAPE_TIMEOUT_S, TelemetrySource

_METRICS = {"gpu_use": "GPU_UTIL", "gpu_memory_mib": "FB_USED", "gpu_power_w": "POWER_USAGE"}
# Prometheus repeats a sample for minutes. One from before the load began would be taken for a current reading.
_FRESH_S = 3


def source(prometheus_url: str, release: str, gpu_count: int) -> TelemetrySource:
    """Utilisation is the mean over the GPUs, and the other readings are sums."""

    def mean(metric: str) -> str:
        fresh = " or ".join(
            f"({each} and time() - timestamp({each}) < {_FRESH_S})" for each in _series(metric, release)
        )
        return f'label_replace(avg({fresh}), "name", "{metric}", "", "")'

    query = " or ".join(map(mean, _METRICS.values()))

    def read() -> dict[str, float]:
        try:
            means = _query(prometheus_url, query)
        except OSError:  # A missed reading must not end the measurement.
            return {}
        scales = dict.fromkeys(_METRICS, float(gpu_count)) | {"gpu_use": 0.01}
        return {name: means[metric] * scales[name] for name, metric in _METRICS.items() if metric in means}

    return read


def why_unreachable(prometheus_url: str) -> str | None:
    try:
        _query(prometheus_url, "vector(1)")
    except OSError as error:
        return _unreachable(prometheus_url, error)
    return None


def why_no_readings(prometheus_url: str, release: str) -> str:
    metric = _METRICS["gpu_memory_mib"]
    try:
        if not _query(prometheus_url, f"count(DCGM_FI_DEV_{metric})"):
            return "Prometheus has no DCGM metrics; check that a DCGM exporter runs and that Prometheus scrapes it"
        if not _query(prometheus_url, f"count({' or '.join(_series(metric, release))})"):
            return "no DCGM metric names the engine's pod; set DCGM_EXPORTER_KUBERNETES=true on the DCGM exporter"
    except OSError as error:
        return _unreachable(prometheus_url, error)
    return f"DCGM's samples were over {_FRESH_S} s old; have Prometheus scrape the DCGM exporter every 2 s"


def _unreachable(prometheus_url: str, error: OSError) -> str:
    origin = Endpoint(prometheus_url, model="").origin
    return f"cannot query Prometheus at {origin} ({error.strerror or error}); check prometheus_url in the lab file"


def _series(metric: str, release: str) -> list[str]:
    # The workload's pod is `exported_pod` unless the scrape honours the exporter's labels.
    return [f'DCGM_FI_DEV_{metric}{{{label}=~"{release}-.*"}}' for label in ("exported_pod", "pod")]


def _query(prometheus_url: str, query: str) -> dict[str, float]:
    """The results by their label `name`. Raises OSError if Prometheus gives no answer."""
    prometheus = Endpoint(prometheus_url, model="")
    path = f"{prometheus.parts.path.rstrip('/')}/api/v1/query?{urlencode({'query': query})}"
    status, body = prometheus.fetch(path, SCRAPE_TIMEOUT_S)
    if status != 200:
        raise OSError(f"HTTP {status}")
    try:
        return {each["metric"].get("name", ""): float(each["value"][1]) for each in json.loads(body)["data"]["result"]}
    except (ValueError, LookupError, TypeError) as error:
        raise OSError("the answer is not a query result") from error
