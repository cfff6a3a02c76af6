"""Runs the search for a capacity against a real server."""

import dataclasses

from labctl.core.engine_model import Calibration
from labctl.core.formatting import figure, share
from labctl.core.results import Capacity, Load
from labctl.measure.experiment import Experiment
from labctl.measure.load_tester import LoadTester
from labctl.measure.point_attempt import PointAttempt
from labctl.metrics import stability
from labctl.metrics.columns import RecordColumns, Timings
from labctl.spec.load import PointLength
from labctl.studies.calibrate.sender import ServerSender
from labctl.studies.size import queueing
from labctl.studies.size.capacity_search import Probe, SearchGoal
from labctl.studies.size.model_search import search_capacity
from labctl.workload.inputs import can_be_simulated
from labctl.workload.schedule import Schedule

# A capacity is not valid if more than this share of its requests belong to probes that are not valid.
_MOST_INVALID = 0.3


def measure_capacity(
    tester: LoadTester, goal: SearchGoal, store_in: Experiment | None = None
) -> tuple[Capacity, Calibration | None]:
    prober = _ServerProber(tester, store_in)
    if not can_be_simulated(tester.workload, tester.spec.body):
        goal = dataclasses.replace(goal, may_calibrate=False)
    capacity, calibration = search_capacity(prober, goal)
    capacity.requests = sum(point.ok + point.failed for point in prober.points)
    # A verified capacity rests on the last load alone.
    probes = prober.points[-1:] if capacity.verification else [each for each in prober.points if not each.load.trace]
    invalid = [point for point in probes if not point.valid and point.ok]
    if sum(each.ok + each.failed for each in invalid) > _MOST_INVALID * sum(each.ok + each.failed for each in probes):
        capacity.problems += max(invalid, key=lambda point: point.ok).problems
    return capacity, calibration


class _ServerProber(ServerSender):
    def __init__(self, tester: LoadTester, experiment: Experiment | None) -> None:
        super().__init__(tester, experiment)
        self.think_s = tester.spec.think_time
        self.stalls_s: list[float] = []

    def send_one_at_a_time(self, count: int) -> Timings:
        if not self.points:
            self._tester.warm_up(Load(concurrency=4))
        self._change_seed()
        return self._measure(Load(concurrency=1), PointLength(requests=count)).columns

    def send(self, probe: Probe) -> Timings:
        # A few conversations offer exactly the rate only if the length is known.
        has_turns = self._tester.workload.mean_turns > 1
        return self._send(probe, PointLength(duration_s=probe.duration_s if has_turns else None))

    def send_scheduled(self, probe: Probe) -> tuple[Schedule, RecordColumns]:
        columns = self._send(probe, PointLength(duration_s=probe.duration_s))
        assert self._tester.latest_schedule
        return self._tester.latest_schedule, columns

    def _send(self, probe: Probe, length: PointLength) -> RecordColumns:
        counted = missed = 0

        def should_stop(attempt: PointAttempt, elapsed_s: float) -> bool:
            nonlocal counted, missed
            if len(attempt.records) < counted:  # The probe has started again, with more workers.
                counted = missed = 0
            if new := attempt.records[counted:]:
                counted += len(new)
                missed += int(queueing.sample_of(0, RecordColumns(new), self._tester.spec.slo).missed.sum())
            return elapsed_s > 0 and probe.should_stop(elapsed_s, counted, missed, attempt.in_flight)

        self._change_seed()
        measurement = self._measure(Load(rate=probe.rate), length, should_stop, probe.unloaded_s)
        self.stalls_s += stability.stalls_s(measurement.columns).tolist()
        if self._experiment:
            point, rate = measurement.point, figure(probe.rate)
            self.say(f"{rate} requests/s: {share(point.slo_attainment)} of {point.ok + point.failed} within the SLO")
        return measurement.columns

    def _change_seed(self) -> None:
        """Each probe has arrivals and lengths of its own."""
        self._tester.workload = dataclasses.replace(self._tester.workload, seed=self._tester.workload.seed + 1)
