"""Gives a server its sources of telemetry, and says why one is missing.

What is certain before the first point becomes a note of the run. The rest goes into `Server.expected_telemetry`, and
becomes a warning of the first point that lacks it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from labctl import engines
from labctl.engines.engine import Engine
from labctl.serving import dcgm, telemetry_sampler
from labctl.serving.endpoint import Endpoint
from labctl.serving.server import Server

NO_ENGINE_METRICS = "No engine metrics were recorded"
NO_GPU_READINGS = "No GPU readings were recorded"
# A busy server answers with these. Any other error status would only be repeated.
_BUSY = (408, 429, 500, 502, 503, 504)


@dataclass(frozen=True)
class MetricsPage:
    """One answer from an address that should have an engine's metrics."""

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
    def engine(self) -> Engine | None:
        return engines.engine_of_metrics(self.text)

    @property
    def router_of(self) -> Engine | None:
        """The engine whose router wrote this page, unless the page also has an engine's own metrics."""
        routed = (engine for engine in engines.ENGINES.values() if engine.is_router_page(self.text))
        return None if self.engine else next(routed, None)

    @property
    def is_worth_reading(self) -> bool:
        if self.status == 200:
            return bool(self.engine) or not self.text.strip()  # TGI's page is empty until its first request.
        return self.status is None or self.status in _BUSY

    def why_no_metrics(self, server: Server) -> str:
        address = self.endpoint.origin + self.path.partition("?")[0]  # The query may hold a key.
        if self.router_of:
            return (
                f"{address} belongs to a router, which does not show the engines' metrics; "
                "pass an engine's own /metrics address as --metrics-url"
            )
        if self.engine:
            return f"{address} gave no count of running requests during the point; the engine may have been too busy"
        if self.status is None:
            return f"cannot reach {address} ({self.error})"
        result = "has no engine metrics that labctl knows" if self.status == 200 else f"answered HTTP {self.status}"
        advice = []
        engine = engines.ENGINES.get(server.engine or "")
        if self.status in (200, 404, 501) and engine and engine.how_to_enable_metrics:
            advice.append(engine.how_to_enable_metrics)
        if server.external:
            advice.append("pass --metrics-url if they are at another address")
        return f"{address} {result}" + (f"; {', or '.join(advice)}" if advice else "")


def add_engine_metrics(server: Server, pages: Sequence[MetricsPage]) -> None:
    """Has these pages read during each point. There is one for each replica."""
    if useless := next((page for page in pages if not page.is_worth_reading), None):
        server.notes.append(f"{NO_ENGINE_METRICS}: {useless.why_no_metrics(server)}.")
        return

    def explain() -> str:
        again = [MetricsPage.fetch(page.endpoint, page.path) for page in pages]
        worst = next((page for page in again if not page.engine), again[0])
        return f"no engine metrics: {worst.why_no_metrics(server)}"

    scrapers = [telemetry_sampler.scraper(page.endpoint, page.path, engines.read_metrics) for page in pages]
    server.telemetry.append(telemetry_sampler.of_replicas(scrapers))
    server.expected_telemetry["requests_running"] = explain


def add_dcgm(server: Server, prometheus_url: str | None, release: str) -> None:
    """DCGM may take a few seconds to learn of the engine's pod, so that is checked only after the first point."""
    if not prometheus_url:
        reason = "the lab has no Prometheus; set monitoring: true or prometheus_url in the lab file"
        server.notes.append(f"{NO_GPU_READINGS}: {reason}.")
        return
    server.telemetry.append(dcgm.source(prometheus_url, release, server.gpu_count))
    if unreachable := dcgm.why_unreachable(prometheus_url):
        server.notes.append(f"GPU readings may be missing: {unreachable}.")
    else:
        server.expected_telemetry["gpu_memory_mib"] = lambda: (
            f"no GPU readings: {dcgm.why_no_readings(prometheus_url, release)}"
        )
