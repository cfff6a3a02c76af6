"""Sends the loads that a calibration or a search chooses to a real server, and stores each as a point."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

from labctl.core.errors import CrashError
from labctl.core.results import Load, Point
from labctl.measure.experiment import Experiment
from labctl.measure.load_tester import LoadTester, StopCondition
from labctl.measure.point_attempt import Measurement, PointAttempt
from labctl.simulate.replay import MeasuredLoad
from labctl.simulate.requests import RequestSource
from labctl.spec.load import PointLength
from labctl.workload import inputs
from labctl.workload.conversations import Trace


class ServerSender:
    def __init__(self, tester: LoadTester, experiment: Experiment | None) -> None:
        self._tester, self._experiment = tester, experiment
        self._began_s = time.monotonic() - tester.server.under_load_s  # The trial requests count too.
        self.points: list[Point] = []
        self.source = RequestSource(tester.workload, tester.tokenizer, tester.server.endpoint.kind)
        self.context_tokens = tester.server.context_tokens
        self.settings: Mapping[str, Any] = tester.server.settings

    @property
    def now_s(self) -> float:
        return time.monotonic() - self._began_s

    def say(self, message: str) -> None:
        self._tester.progress.say(message)

    def send_trace(self, trace: Trace, limit_s: float, one_at_a_time: bool = False) -> MeasuredLoad:
        tester, workload = self._tester, self._tester.workload
        if tester.spec.warmup and not self.points:  # A calibration has a short warm-up of its own.
            tester.warm_up(Load(concurrency=4))
        words = tester.tokenizer.single_token_words() if workload.prompts and tester.tokenizer else workload.words
        designed = inputs.synthetic(workload, max(trace.input_tokens), max(trace.output_tokens))
        load = Load(concurrency=1) if one_at_a_time else Load(trace="calibration", speed=1)
        length = PointLength(requests=len(trace.offsets_s), drain_s=max(1, limit_s - trace.offsets_s[-1]))
        tester.workload = dataclasses.replace(designed, trace=trace, words=words)
        try:
            measurement = self._measure(load, length, lambda _, elapsed_s: elapsed_s > limit_s)
        finally:
            tester.workload = workload
        return MeasuredLoad(measurement.columns.records, measurement.samples)

    def _measure(
        self,
        load: Load,
        length: PointLength,
        should_stop: StopCondition = PointAttempt.is_long_enough,
        request_s: float = 0,
    ) -> Measurement:
        workers = 1 if load.concurrency else max((point.workers or 1 for point in self.points), default=1)
        measurement = self._tester.measure(
            load, length, should_stop=should_stop, request_s=request_s, fewest_workers=workers
        )
        self.points.append(measurement.point)
        if self._experiment:
            self._experiment.store(measurement)
        if measurement.error:
            raise measurement.error
        if not any(point.ok for point in self.points):
            raise CrashError(f"every request failed: {next(iter(measurement.point.failures.values())).message}")
        return measurement
