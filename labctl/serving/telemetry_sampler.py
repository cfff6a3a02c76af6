"""Reads the engine's /metrics, and any other source of readings, in the background of a point."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from labctl.metrics.telemetry import TelemetrySample
from labctl.serving.endpoint import Endpoint
from labctl.serving.engine_metrics import combine

TelemetrySource = Callable[[], dict[str, float]]

SCRAPE_TIMEOUT_S = 2.0
_EVERY_S = 1.0


def of_replicas(sources: Sequence[TelemetrySource]) -> TelemetrySource:
    """Combines the readings of all replicas. A reading that one replica lacks is left out."""

    def read() -> dict[str, float]:
        readings = [source() for source in sources]
        shared = [name for name in readings[0] if all(name in reading for reading in readings)]
        return combine({name: [reading[name] for reading in readings] for name in shared})

    return read


def scraper(endpoint: Endpoint, path: str, parse: Callable[[str], dict[str, float]]) -> TelemetrySource:
    def scrape() -> dict[str, float]:
        try:
            return parse((endpoint.page(path, SCRAPE_TIMEOUT_S) or b"").decode())
        except ValueError:  # A missed reading must not end the measurement.
            return {}

    return scrape


class Sampler:
    """Reads each source on entry, every second, and on exit, so that counters span the whole point."""

    def __init__(self, sources: Sequence[TelemetrySource]) -> None:
        self._sources = sources
        self._readings: list[tuple[float, dict[str, float]]] = []
        self._stopping = threading.Event()
        # Each source has its own thread, so that a busy engine does not delay the readings of the GPU.
        self._threads = [threading.Thread(target=self._watch, args=(s,), daemon=True) for s in sources]

    def __enter__(self) -> Self:
        for source, thread in zip(self._sources, self._threads, strict=True):
            self._read(source)
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def samples(self, origin_s: float) -> list[TelemetrySample]:
        return [TelemetrySample(at_s - origin_s, *item) for at_s, reading in self._readings for item in reading.items()]

    def _watch(self, source: TelemetrySource) -> None:
        stopping = False
        while not stopping:
            stopping = self._stopping.wait(_EVERY_S)
            self._read(source)

    def _read(self, source: TelemetrySource) -> None:
        reading = source()
        self._readings.append((time.monotonic(), reading))
