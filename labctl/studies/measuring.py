"""Measures one point: warms up, sends the load, decides when there has been enough, and judges it."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

from labctl.adapters.loadgen import pool
from labctl.adapters.loadgen.worker import Report
from labctl.adapters.sampling import Sampler
from labctl.adapters.store import runs
from labctl.core import metrics, telemetry, verdict
from labctl.core.columns import Columns
from labctl.core.errors import LabError
from labctl.core.records import Record
from labctl.core.results import Load, Point
from labctl.core.workload import CPU_LENGTHS, Workload
from labctl.studies import inputs
from labctl.studies.driver import Driver
from labctl.studies.point_telemetry import add_telemetry
from labctl.studies.progress import Progress

CUT_SHORT = "cut short: the requests then under way are missing"
# Unless told otherwise, the warm-up is one request for each stream, within these bounds.
_WARMUP = (4, 64)
# A worker that takes this share of a core, over this many reports, has none to spare for a burst.
_BUSY_SHARE = 0.85
_BUSY_REPORTS = 15
# Fewer requests than this can pile up by chance.
_FEWEST_IN_A_BACKLOG = 20
# The share of the prompts that a cache may hold beyond what they were meant to have in common.
_UNEXPECTED_HITS = 0.1


@dataclass
class Measurement:
    point: Point
    columns: Columns
    samples: list[telemetry.Sample]
    # What cut the point short. The caller stores the point, then raises this.
    error: BaseException | None = None


@dataclass
class Attempt:
    """One go at a point, with a given number of workers: none, if another tool sends it."""

    workers: int
    started: str = field(default_factory=runs.now)
    records: list[Record] = field(default_factory=list)
    failed: int = 0
    problems: list[str] = field(default_factory=list)
    stopped: bool = False
    overworked: bool = False
    steady: bool = False
    latest_success_s: float = 0.0
    next_look_s: float = metrics.STEADY_AFTER_S
    in_flight: dict[int, int] = field(default_factory=dict)
    cpu_shares: dict[int, deque[float]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=_BUSY_REPORTS))
    )

    def take(self, report: Report) -> None:
        for finished in report.finished:
            self.records.append(record := finished.record)
            if record.cause:
                self.failed += 1
            else:
                self.latest_success_s = max(self.latest_success_s, record.end_s)
        self.in_flight[report.worker] = report.in_flight
        self.cpu_shares[report.worker].append(report.cpu_share)


# Whether an attempt has had enough, after so many seconds.
Enough = Callable[[Attempt, float], bool]


class Measurer:
    def __init__(self, driver: Driver, workload: Workload, price_per_hour: float | None, progress: Progress) -> None:
        self.driver, self._spec = driver, driver.spec
        self.workload, self._price_per_hour, self.progress = workload, price_per_hour, progress
        self._probing_workers = 1

    def measure(self, load: Load) -> Measurement:
        def is_enough(attempt: Attempt, elapsed_s: float) -> bool:
            return self._spec.runs_until_steady and self._is_enough(load, attempt, elapsed_s)

        return self._measure(load, is_enough, self._spec.requests, warms_up=True, least_workers=1)

    def probe(self, load: Load, is_over: Enough | None, requests: int | None) -> Measurement:
        """A point of a search, on a server that is warm already."""
        measurement = self._measure(load, is_over, requests, False, self._probing_workers if load.rate else 1)
        self._probing_workers = max(self._probing_workers, measurement.point.workers or 1)
        return measurement

    def _measure(
        self, load: Load, is_over: Enough | None, requests: int | None, warms_up: bool, least_workers: int
    ) -> Measurement:
        """When one process cannot keep up and there are cores to spare, the point starts again with more."""
        streams = load.concurrency or 0
        most = min(self._spec.workers or pool.cores(), streams or math.inf)
        workers = max(least_workers, pool.workers_for(streams), int(most) if self._spec.workers else 1)
        while True:
            if warms_up:
                self.warm_up(load, workers)
            attempt = Attempt(workers)
            error: BaseException | None = None
            with Sampler(self.driver.server.telemetry) as sampler:
                try:
                    self._send(load, attempt, is_over, requests, may_grow=workers < most)
                    if attempt.failed:
                        self.driver.server.confirm()
                except (KeyboardInterrupt, LabError) as cause:
                    if not attempt.records:
                        raise
                    self.driver.pool.abort()
                    attempt.problems.append(CUT_SHORT)
                    error = cause
            if error or not attempt.overworked:
                return self.judged(load, attempt, sampler.samples(self.driver.pool.origin_s), error)
            workers = int(min(2 * workers, most))
            self.progress.say(f"One core is not enough to send {load}: starting it again with {workers} processes")

    def warm_up(self, load: Load, workers: int) -> list[Record]:
        streams = min(max(load.concurrency or 0, _WARMUP[0]), _WARMUP[1])
        requests = streams if self._spec.warmup is None else self._spec.warmup
        if not requests:
            return []
        workload = self.workload
        if workload.prompts or workload.trace:  # Sending those now would leave them in the server's cache.
            workload = inputs.synthetic(workload, workload.template_tokens + CPU_LENGTHS[0], 16)
        streams = min(load.concurrency or streams, requests)
        attempt = Attempt(min(workers, streams))
        for report in self.driver.send(workload, Load(concurrency=streams), requests, None, attempt.workers):
            attempt.take(report)
            self._show(f"{load}: warm-up", len(attempt.records) / requests, attempt)
            self.driver.server.check()
        return attempt.records

    def _send(self, load: Load, attempt: Attempt, is_over: Enough | None, requests: int | None, may_grow: bool) -> None:
        spec, driver = self._spec, self.driver
        for report in driver.send(self.workload, load, requests, spec.duration, attempt.workers):
            attempt.take(report)
            driver.server.check()
            elapsed_s = time.monotonic() - driver.pool.origin_s
            self._show(
                f"{load}: draining" if attempt.stopped else str(load),
                self._share(attempt, elapsed_s),
                attempt,
            )
            if attempt.stopped:
                continue
            shares = attempt.cpu_shares[report.worker]
            if may_grow and not report.done and len(shares) == _BUSY_REPORTS and fmean(shares) > _BUSY_SHARE:
                attempt.stopped = attempt.overworked = True
                driver.pool.abort()
            elif self._is_dead(attempt) or (is_over and is_over(attempt, elapsed_s)):
                attempt.stopped = True
                driver.pool.stop()

    def _is_dead(self, attempt: Attempt) -> bool:
        """A server that fails everything for long is not worth the rest of the point's time."""
        patience_s = max(2 * self._spec.timeout, 10)
        if not attempt.records or attempt.records[-1].start_s - attempt.latest_success_s < patience_s:
            return False
        if sum(record.cause is not None for record in attempt.records[-3:]) < 3:
            return False
        attempt.problems.append(f"stopped early: every request failed for {patience_s:g} s")
        return True

    def _is_enough(self, load: Load, attempt: Attempt, elapsed_s: float) -> bool:
        if elapsed_s >= self._spec.max_duration:
            return True
        if elapsed_s < attempt.next_look_s or not attempt.records:
            return False
        attempt.next_look_s = elapsed_s * 1.2
        point = metrics.summarise(Columns(attempt.records), load)
        # A queue that holds many seconds' arrivals will not settle, and each further one must be drained.
        backlog = sum(attempt.in_flight.values())
        backlog_s = backlog / load.rate if load.rate and backlog >= _FEWEST_IN_A_BACKLOG else 0
        first_s = attempt.records[0].end_s - attempt.records[0].start_s
        overloaded = point.saturated or (point.requests_per_s or 0) < 0.7 * (load.rate or 0)
        attempt.steady = metrics.is_steady(point)
        return attempt.steady or (overloaded and backlog_s > max(5, 3 * first_s)) or not point.ok

    def _share(self, attempt: Attempt, elapsed_s: float) -> float:
        spec, trace = self._spec, self.workload.trace
        requests = len(trace.offsets_s) if trace else spec.requests
        seconds = spec.max_duration if spec.runs_until_steady else spec.duration
        return max(len(attempt.records) / (requests or math.inf), elapsed_s / (seconds or math.inf))

    def _show(self, label: str, share: float, attempt: Attempt) -> None:
        in_flight = sum(attempt.in_flight.values())
        self.progress.advance(label, min(share, 1), len(attempt.records), attempt.failed, in_flight)

    def judged(
        self, load: Load, attempt: Attempt, samples: list[telemetry.Sample], error: BaseException | None
    ) -> Measurement:
        spec, workload = self._spec, self.workload
        columns = Columns(attempt.records)
        point = metrics.summarise(columns, load, spec.slo, spec.percentile, self._price_per_hour)
        point.workers, point.started = attempt.workers or None, attempt.started
        samples, problems, warnings = add_telemetry(point, columns, self.driver.server, samples)
        steady = attempt.steady or metrics.is_steady(point)
        if spec.runs_until_steady and point.ok and not (error or point.saturated or steady):
            longer = "--max-duration" if attempt.workers else "--duration"
            warnings.append(f"the figures were not yet steady; a longer {longer} narrows their intervals")
        shared = (workload.template_tokens + workload.prefix_tokens) / workload.input_tokens
        unique = not (workload.prompts or workload.trace or workload.turns > 1)
        if unique and (point.cache_hit_rate or 0) > shared + _UNEXPECTED_HITS:
            warnings.append(
                f"{point.cache_hit_rate:.0%} of the input came from the prefix cache, though these prompts share "
                f"only {shared:.0%}: the server has seen this --seed before, or has other clients"
            )
        verdict.judge(point, columns, [*self.driver.server.doubts, *attempt.problems, *problems], warnings)
        return Measurement(point, columns, samples, error)
