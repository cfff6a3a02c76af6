"""Runs the search for a capacity against a real server."""

import dataclasses
import time

from labctl.core.errors import CrashError
from labctl.core.formatting import figure, share
from labctl.core.results import Capacity, Load, Point
from labctl.measure.experiment import Experiment
from labctl.measure.load_tester import LoadTester, StopCondition
from labctl.measure.point_attempt import Measurement, PointAttempt
from labctl.metrics.columns import RecordColumns, Timings
from labctl.spec.load import PointLength
from labctl.studies.size import queueing
from labctl.studies.size.capacity_search import Probe, SearchGoal, find_capacity

# A capacity is not valid if more than this share of its requests belong to probes that are not valid.
_MOST_INVALID = 0.3


def measure_capacity(tester: LoadTester, goal: SearchGoal, store_in: Experiment | None = None) -> Capacity:
    prober = _ServerProber(tester, store_in)
    tester.warm_up(Load(concurrency=4))
    capacity = find_capacity(prober, goal)
    invalid = [point for point in prober.points if not point.valid and point.ok]
    capacity.requests = sum(point.ok + point.failed for point in prober.points)
    if sum(point.ok + point.failed for point in invalid) > _MOST_INVALID * capacity.requests:
        capacity.problems = max(invalid, key=lambda point: point.ok).problems
    return capacity


class _ServerProber:
    def __init__(self, tester: LoadTester, experiment: Experiment | None) -> None:
        self._tester, self._experiment, self._began_s = tester, experiment, time.monotonic()
        self.points: list[Point] = []

    @property
    def now_s(self) -> float:
        return time.monotonic() - self._began_s

    def send_one_at_a_time(self, count: int) -> Timings:
        measurement = self._measure(Load(concurrency=1), PointLength(requests=count), PointAttempt.is_long_enough)
        if not measurement.point.ok:
            raise CrashError(f"every request failed: {next(iter(measurement.point.failures.values())).message}")
        return measurement.columns

    def send(self, probe: Probe) -> Timings:
        counted = missed = 0

        def should_stop(attempt: PointAttempt, elapsed_s: float) -> bool:
            nonlocal counted, missed
            if len(attempt.records) < counted:  # The probe has started again, with more workers.
                counted = missed = 0
            if new := attempt.records[counted:]:
                counted += len(new)
                missed += int(queueing.sample_of(0, RecordColumns(new), self._tester.spec.slo).missed.sum())
            return probe.should_stop(elapsed_s, counted, missed, attempt.in_flight)

        return self._measure(Load(rate=probe.rate), PointLength(), should_stop).columns

    def _measure(self, load: Load, length: PointLength, should_stop: StopCondition) -> Measurement:
        tester = self._tester
        # Each probe has arrivals and lengths of its own.
        tester.workload = dataclasses.replace(tester.workload, seed=tester.workload.seed + 1)
        workers = max((point.workers or 1 for point in self.points), default=1) if load.rate else 1
        measurement = tester.measure(load, length, should_stop=should_stop, warm_up=False, fewest_workers=workers)
        self.points.append(point := measurement.point)
        if self._experiment:
            self._experiment.store(measurement)
            label = f"{figure(load.rate)} requests/s" if load.rate else "one at a time"
            tester.progress.say(f"{label}: {share(point.slo_attainment)} of {point.ok + point.failed} within the SLO")
        if measurement.error:
            raise measurement.error
        return measurement
