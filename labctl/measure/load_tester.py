"""Measures one point: warms up, sends the load, decides when there has been enough, and judges it."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median

from labctl.core.errors import LabError
from labctl.core.progress import Progress
from labctl.core.records import Record
from labctl.core.results import Load, Point
from labctl.measure.driver import Driver
from labctl.measure.loadgen import pool
from labctl.measure.loadgen.worker import Report
from labctl.measure.point_telemetry import add_telemetry
from labctl.metrics import point_summary, stopping, telemetry, validity
from labctl.metrics.columns import Columns
from labctl.serving.telemetry_sampler import Sampler
from labctl.store import run_folders
from labctl.workload import inputs
from labctl.workload.conversations import CPU_LENGTHS, Workload
from labctl.workload.schedule import Schedule

CUT_SHORT = "cut short: the requests then under way are missing"
# Unless told otherwise, the warm-up is one request for each stream, within these bounds.
_WARMUP = (4, 64)
# A worker that takes this share of a core, over this many reports, has none to spare for a burst.
_BUSY_SHARE = 0.85
_BUSY_REPORTS = 15
# The lead-in of conversations allows for requests that take this many times as long as in the warm-up.
_LEAD_IN_SLOWDOWN = 2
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
    started: str = field(default_factory=run_folders.now)
    records: list[Record] = field(default_factory=list)
    failed: int = 0
    problems: list[str] = field(default_factory=list)
    stopped: bool = False
    overworked: bool = False
    # For a point with no length.
    stopping_rule: stopping.StoppingRule | None = None
    latest_success_s: float = 0.0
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


def _stopping_rule_is_met(attempt: Attempt, elapsed_s: float) -> bool:
    rule = attempt.stopping_rule
    if not rule or not rule.is_due(elapsed_s):
        return False
    return rule.should_stop(Columns(attempt.records), elapsed_s, sum(attempt.in_flight.values()))


class Measurer:
    def __init__(self, driver: Driver, workload: Workload, price_per_hour: float | None, progress: Progress) -> None:
        self.driver, self._spec = driver, driver.spec
        self.workload, self._price_per_hour, self.progress = workload, price_per_hour, progress
        self._probing_workers = 1

    def measure(self, load: Load) -> Measurement:
        return self._measure(load, None, self._spec.requests, warms_up=True, least_workers=1)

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
            schedule = self._schedule(load, requests, self.warm_up(load, workers) if warms_up else [])
            attempt = Attempt(workers)
            if self._spec.runs_until_steady:
                attempt.stopping_rule = stopping.StoppingRule(schedule, self._spec.given_max_duration)
            error: BaseException | None = None
            with Sampler(self.driver.server.telemetry) as sampler:
                try:
                    self._send(schedule, attempt, is_over, may_grow=workers < most)
                    if attempt.failed:
                        self.driver.server.confirm()
                except (KeyboardInterrupt, LabError) as cause:
                    if not attempt.records:
                        raise
                    self.driver.pool.abort()
                    attempt.problems.append(CUT_SHORT)
                    error = cause
            if error or not attempt.overworked:
                samples = sampler.samples(self.driver.pool.origin_s)
                samples = [each for each in samples if each.time_s >= 0 or not schedule.lead_in_s]
                return self.judged(load, attempt, samples, error)
            workers = int(min(2 * workers, most))
            self.progress.say(f"One core is not enough to send {load}: starting it again with {workers} processes")

    def expected_request_s(self, warm_up: Sequence[Record]) -> float:
        """How long one of the workload's requests takes, going by the warm-up, whose answers may be shorter."""

        def whole_s(record: Record) -> float:
            decode_s = (record.last_s or 0) - (record.first_s or 0)
            longer = self.workload.output_tokens / (record.asked_output_tokens or self.workload.output_tokens)
            return record.end_s - record.start_s + (longer - 1) * decode_s

        return median(map(whole_s, warm_up)) if warm_up else 0

    def _schedule(self, load: Load, requests: int | None, warm_up: Sequence[Record]) -> Schedule:
        spec, workload = self._spec, self.workload
        schedule = self.driver.schedule(workload, load, requests, spec.duration)
        if not load.rate:
            return schedule
        request_s = self.expected_request_s(warm_up)
        if workload.mean_turns > 1:
            lead_in_s = (workload.most_turns - 1) * (spec.think_time + _LEAD_IN_SLOWDOWN * request_s)
            schedule = replace(schedule, lead_in_s=lead_in_s)
            if spec.runs_until_steady:  # Few conversations offer the rate asked only over a length that is planned.
                return replace(
                    schedule, duration_s=stopping.planned_length_s(load.rate, request_s, spec.given_max_duration)
                )
        elif spec.runs_until_steady:
            return replace(schedule, period_s=stopping.time_limit_s(request_s, spec.given_max_duration))
        return schedule

    def warm_up(self, load: Load, workers: int) -> list[Record]:
        streams = min(max(load.concurrency or 0, _WARMUP[0]), _WARMUP[1])
        requests = streams if self._spec.warmup is None else self._spec.warmup
        if not requests:
            return []
        workload = self.workload
        if workload.prompts or workload.trace:  # Sending those now would leave them in the server's cache.
            workload = inputs.synthetic(workload, workload.template_tokens + CPU_LENGTHS[0], 16)
        workload = replace(workload, turns=1)
        streams = min(load.concurrency or streams, requests)
        attempt = Attempt(min(workers, streams))
        schedule = self.driver.schedule(workload, Load(concurrency=streams), requests, None)
        for report in self.driver.send(schedule, attempt.workers):
            attempt.take(report)
            self._show(f"{load}: warm-up", len(attempt.records) / requests, attempt)
            self.driver.server.check()
        return attempt.records

    def _send(self, schedule: Schedule, attempt: Attempt, is_over: Enough | None, may_grow: bool) -> None:
        driver, load = self.driver, schedule.load
        for report in driver.send(schedule, attempt.workers):
            attempt.take(report)
            driver.server.check()
            elapsed_s = time.monotonic() - driver.pool.origin_s
            phase = ": draining" if attempt.stopped else ": warm-up" if elapsed_s < 0 else ""
            self._show(f"{load}{phase}", self._share(schedule, attempt, elapsed_s), attempt)
            if attempt.stopped:
                continue
            shares = attempt.cpu_shares[report.worker]
            if may_grow and not report.done and len(shares) == _BUSY_REPORTS and fmean(shares) > _BUSY_SHARE:
                attempt.stopped = attempt.overworked = True
                driver.pool.abort()
            elif self._is_dead(attempt) or (is_over or _stopping_rule_is_met)(attempt, elapsed_s):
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

    def _share(self, schedule: Schedule, attempt: Attempt, elapsed_s: float) -> float:
        trace = self.workload.trace
        requests = len(trace.offsets_s) if trace else self._spec.requests
        seconds = schedule.duration_s or (attempt.stopping_rule.limit_s if attempt.stopping_rule else None)
        return max(len(attempt.records) / (requests or math.inf), elapsed_s / (seconds or math.inf))

    def _show(self, label: str, share: float, attempt: Attempt) -> None:
        in_flight = sum(attempt.in_flight.values())
        self.progress.advance(label, min(share, 1), len(attempt.records), attempt.failed, in_flight)

    def judged(
        self, load: Load, attempt: Attempt, samples: list[telemetry.Sample], error: BaseException | None
    ) -> Measurement:
        spec, workload = self._spec, self.workload
        columns = Columns(attempt.records)
        point = point_summary.summarise(columns, load, spec.slo, spec.percentile, self._price_per_hour)
        point.workers, point.started = attempt.workers or None, attempt.started
        samples, problems, warnings = add_telemetry(point, columns, self.driver.server, samples)
        steady = (attempt.stopping_rule and attempt.stopping_rule.found_steady) or stopping.is_steady(point, columns)
        if spec.runs_until_steady and point.ok and not (error or point.saturated or steady):
            warnings.append("the figures were not yet steady; a longer --duration narrows their intervals")
        shared = (workload.template_tokens + workload.prefix_tokens) / workload.input_tokens
        unique = not (workload.prompts or workload.trace or workload.turns > 1)
        if unique and (point.cache_hit_rate or 0) > shared + _UNEXPECTED_HITS:
            warnings.append(
                f"{point.cache_hit_rate:.0%} of the input came from the prefix cache, though these prompts share "
                f"only {shared:.0%}: the server has seen this --seed before, or has other clients"
            )
        validity.judge(point, columns, [*self.driver.server.doubts, *attempt.problems, *problems], warnings)
        return Measurement(point, columns, samples, error)
