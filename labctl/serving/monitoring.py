"""Gives a server its sources of telemetry, and says why one is missing.

What is certain before the first point becomes a note of the run. The rest goes into `Server.expected_telemetry`, and
becomes a warning of the first point that lacks it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from labctl.serving import dcgm, engine_metrics, telemetry_sampler
from labctl.serving.endpoint import Endpoint
from labctl.serving.server import Server

NO_ENGINE_METRICS = "No engine metrics were recorded"
NO_GPU_READINGS = "No GPU readings were recorded"

_HOW_TO_ENABLE = {
    "vllm": "start vLLM without --disable-log-stats",
    "sglang": "start SGLang with --enable-metrics",
    "llamacpp": "start llama-server with --metrics",
}
# A server that is busy answers with these. Any other error status would only come again.
_BUSY = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class MetricsPage:
    """One look at an address that should have an engine's metrics."""

    endpoint: Endpoint
    path: str
    # None if no answer came.
    status: int | None
    text: str = ""
    error: str = ""

    @classmethod
    def fetch(cls, endpoint: Endpoint, path: str) -> Self:
        try:
            status, body = endpoint.fetch(path, telemetry_sampler.SCRAPE_TIMEOUT_S)
        except OSError as error:
            return cls(endpoint, path, None, error=error.strerror or str(error))
        return cls(endpoint, path, status, body.decode(errors="replace") if status == 200 else "")

    @property
    def engine(self) -> str | None:
        return engine_metrics.engine_of(self.text)

    @property
    def is_router(self) -> bool:
        return engine_metrics.is_router(self.text) and not self.engine

    @property
    def is_worth_reading(self) -> bool:
        if self.status == 200:
            return bool(self.engine) or not self.text.strip()  # TGI's page is empty until its first request.
        return self.status is None or self.status in _BUSY

    def why_no_metrics(self, server: Server) -> str:
        address = self.endpoint.origin + self.path.partition("?")[0]  # The query may hold a key.
        if self.is_router:
            return (
                f"{address} belongs to a router, whose gauges are not the engines'; "
                "pass an engine's own /metrics address as --metrics-url"
            )
        if self.engine:
            return f"{address} gave no count of running requests during the point; the engine may have been too busy"
        if self.status is None:
            return f"cannot reach {address} ({self.error})"
        found = "has no engine metrics that labctl knows" if self.status == 200 else f"answered HTTP {self.status}"
        advice = []
        if self.status in (200, 404, 501) and server.engine in _HOW_TO_ENABLE:
            advice.append(_HOW_TO_ENABLE[server.engine])
        if server.external:
            advice.append("pass --metrics-url if they are at another address")
        return f"{address} {found}" + (f"; {', or '.join(advice)}" if advice else "")


def add_engines(server: Server, pages: Sequence[MetricsPage]) -> None:
    """Read these pages during each point, one for each replica."""
    if useless := next((page for page in pages if not page.is_worth_reading), None):
        server.notes.append(f"{NO_ENGINE_METRICS}: {useless.why_no_metrics(server)}.")
        return

    def explain() -> str:
        again = [MetricsPage.fetch(page.endpoint, page.path) for page in pages]
        worst = next((page for page in again if not page.engine), again[0])
        return f"no engine metrics: {worst.why_no_metrics(server)}"

    scrapers = [telemetry_sampler.scraper(page.endpoint, page.path) for page in pages]
    server.telemetry = [*server.telemetry, telemetry_sampler.of_replicas(scrapers)]
    server.expected_telemetry["requests_running"] = explain


def expect_dcgm(server: Server, prometheus_url: str | None, release: str) -> None:
    """Whether DCGM knows the engine's pod is left to the first point, because it may take a few seconds to."""
    if not prometheus_url:
        reason = "the lab has no Prometheus; set monitoring: true or prometheus_url in the lab file"
        server.notes.append(f"{NO_GPU_READINGS}: {reason}.")
    elif unreachable := dcgm.why_unreachable(prometheus_url):
        server.notes.append(f"GPU readings may be missing: {unreachable}.")
    else:
        server.expected_telemetry["gpu_memory_mib"] = lambda: (
            f"no GPU readings: {dcgm.why_no_readings(prometheus_url, release)}"
        )
