"""`labctl size`: the capacity of one replica."""

import dataclasses
import time
from collections.abc import Callable

from labctl.core.errors import CrashError
from labctl.core.formatting import figure, share
from labctl.core.results import Capacity, Load, Point
from labctl.measure.experiment import Study, Work
from labctl.measure.load_tester import Attempt, Enough, Measurement, Measurer
from labctl.metrics.columns import Columns, Timings
from labctl.studies.size import queueing
from labctl.studies.size.capacity_search import Goal, Probe, find_capacity

# A capacity is not valid if probes that are not valid hold this share of its requests.
_SPOILT = 0.3


class _Prober:
    def __init__(self, measurer: Measurer, keep: Callable[[Measurement], None]) -> None:
        self._measurer, self._keep, self._began_s = measurer, keep, time.monotonic()
        self.points: list[Point] = []

    @property
    def now_s(self) -> float:
        return time.monotonic() - self._began_s

    def alone(self, count: int) -> Timings:
        measurement = self._measure(Load(concurrency=1), None, count)
        if not measurement.point.ok:
            raise CrashError(f"every request failed: {next(iter(measurement.point.failures.values())).message}")
        return measurement.columns

    def send(self, probe: Probe) -> Timings:
        slo_s, counted, missed = self._measurer.driver.spec.slo, 0, 0

        def is_over(attempt: Attempt, elapsed_s: float) -> bool:
            nonlocal counted, missed
            if len(attempt.records) < counted:  # It has begun again, with more workers.
                counted = missed = 0
            if new := attempt.records[counted:]:
                counted, missed = (
                    counted + len(new),
                    missed + int(queueing.sample_of(0, Columns(new), slo_s).missed.sum()),
                )
            return probe.is_over(elapsed_s, counted, missed, sum(attempt.in_flight.values()))

        return self._measure(Load(rate=probe.rate), is_over, None).columns

    def _measure(self, load: Load, is_over: Enough | None, count: int | None) -> Measurement:
        measurer = self._measurer
        # Each probe has arrivals and lengths of its own.
        measurer.workload = dataclasses.replace(measurer.workload, seed=measurer.workload.seed + 1)
        measurement = measurer.probe(load, is_over, count)
        self.points.append(measurement.point)
        self._keep(measurement)
        if measurement.error:
            raise measurement.error
        return measurement


def capacity_of(measurer: Measurer, goal: Goal, keep: Callable[[Measurement], None] = lambda _: None) -> Capacity:
    prober = _Prober(measurer, keep)
    measurer.warm_up(Load(concurrency=4), workers=1)
    found = find_capacity(prober, goal)
    spoilt = [point for point in prober.points if not point.valid and point.ok]
    found.requests = sum(point.ok + point.failed for point in prober.points)
    if sum(point.ok + point.failed for point in spoilt) > _SPOILT * found.requests:
        found.problems = max(spoilt, key=lambda point: point.ok).problems
    return found


def _measure(work: Work) -> None:
    spec, run = work.plan.spec, work.folder.run

    def keep(measurement: Measurement) -> None:
        work.store(measurement)
        point = measurement.point
        load = f"{figure(point.load.rate)} requests/s" if point.load.rate else "one at a time"
        work.progress.say(f"{load}: {share(point.slo_attainment)} of {point.ok + point.failed} within the SLO")

    if not run.capacity:
        with work.measuring() as measurer:
            run.capacity = capacity_of(measurer, Goal(spec.slo, spec.percentile, spec.time_limit), keep)
            work.folder.save()


def _plot(work: Work) -> None:
    from labctl.store import run_plots, search_plots

    run_plots.save(search_plots.capacity([work.folder.run]), work.folder.path / "plots" / "capacity.png")


STUDY = Study(_measure, _plot)
