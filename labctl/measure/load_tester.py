"""Sends load to one server: warms it up, measures a point, and sees that no two points share a prompt."""

import math
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from labctl.core.errors import LabError
from labctl.core.progress import Progress
from labctl.core.records import Record
from labctl.core.results import Load
from labctl.measure.answer_check import outcome_of
from labctl.measure.loadgen import pool
from labctl.measure.loadgen.exchange import FinishedRequest
from labctl.measure.loadgen.pacer import LoadJob
from labctl.measure.loadgen.pool import WorkerPool
from labctl.measure.loadgen.worker import WorkerReport
from labctl.measure.point_attempt import Measurement, PointAttempt
from labctl.metrics import stopping, telemetry
from labctl.serving.server import Server
from labctl.serving.telemetry_sampler import Sampler
from labctl.spec.load import CPU_LENGTHS, PointLength, WorkloadOptions
from labctl.system import hardware
from labctl.workload import inputs
from labctl.workload.conversations import Workload
from labctl.workload.schedule import Schedule
from labctl.workload.tokenizer import Tokenizer

# By default the warm-up is one request for each stream, within these bounds.
_FEWEST_WARM_UPS, _MOST_WARM_UPS = 4, 64
# The lead-in of conversations allows for requests that take this many times as long as in the warm-up.
_LEAD_IN_SLOWDOWN = 2

# Whether an attempt can stop, after so many seconds.
StopCondition = Callable[[PointAttempt, float], bool]


@dataclass
class LoadTester:
    spec: WorkloadOptions
    server: Server
    pool: WorkerPool
    workload: Workload
    tokenizer: Tokenizer | None
    progress: Progress
    price_per_hour: float | None = None
    # Synthetic conversations and the user's prompts are counted separately: a warm-up uses none of the latter.
    synthetic_sent: int = 0
    prompts_sent: int = 0
    # The schedule of the point that was measured last.
    latest_schedule: Schedule | None = None

    def measure(
        self,
        load: Load,
        length: PointLength,
        *,
        should_stop: StopCondition = PointAttempt.is_long_enough,
        request_s: float | None = None,
        fewest_workers: int = 1,
    ) -> Measurement:
        """When one process cannot keep up and there are cores to spare, the point starts again with more.

        `request_s` is about how long a request takes. If it is given, there is no warm-up, which would find that out.
        """
        streams = load.concurrency or 0
        most = min(self.spec.workers or hardware.cores(), streams or math.inf)
        workers = max(fewest_workers, pool.workers_for(streams), int(most) if self.spec.workers else 1)
        while True:
            expected_s = self.expected_request_s(self.warm_up(load, workers)) if request_s is None else request_s
            self.latest_schedule = schedule = self._schedule_of_point(load, length, expected_s)
            rule = stopping.StoppingRule(schedule, length.limit_s) if length.until_steady else None
            attempt = PointAttempt(load, workers, length.until_steady, rule)
            with Sampler(self.server.telemetry) as sampler:
                try:
                    self._run_attempt(schedule, length, attempt, should_stop, can_add_workers=workers < most)
                    if attempt.failed:
                        self.server.confirm_alive()
                except (KeyboardInterrupt, LabError) as error:
                    if not attempt.records:
                        raise
                    self.pool.abort()
                    attempt.error = error
            if attempt.error or not attempt.overloaded:
                samples = sampler.samples(self.pool.origin_s)
                return self.judge(attempt, [each for each in samples if each.time_s >= 0 or not schedule.lead_in_s])
            workers = int(min(2 * workers, most))
            self.progress.say(f"One core is not enough to send {load}: starting it again with {workers} processes")

    def judge(self, attempt: PointAttempt, samples: list[telemetry.TelemetrySample]) -> Measurement:
        return attempt.judge(self.spec, self.workload, self.server, self.price_per_hour, samples)

    def warm_up(self, load: Load, workers: int = 1) -> list[Record]:
        streams = min(max(load.concurrency or 0, _FEWEST_WARM_UPS), _MOST_WARM_UPS)
        requests = streams if self.spec.warmup is None else self.spec.warmup
        if not requests:
            return []
        workload = self.workload
        if workload.prompts or workload.trace:  # Sending those now would leave them in the server's cache.
            workload = inputs.synthetic(workload, workload.template_tokens + CPU_LENGTHS[0], 16)
            workload = replace(workload, batch_size=self.workload.batch_size, images=self.workload.images)
        streams = min(load.concurrency or streams, requests)
        attempt = PointAttempt(Load(concurrency=streams), min(workers, streams))
        for report in self._send(self.schedule(replace(workload, turns=1), attempt.load, requests), attempt.workers):
            attempt.add(report)
            self._show(f"{load}: warm-up", len(attempt.records) / requests, attempt)
            self.server.check()
        return attempt.records

    def send_one(self, workload: Workload) -> Record:
        """A trial request, which is not part of any point."""
        prompts_sent = self.prompts_sent
        reports = list(self._send(self.schedule(workload, Load(concurrency=1), requests=1)))
        self.prompts_sent = prompts_sent
        self.server.check()
        return next(finished.record for report in reports for finished in report.finished)

    def expected_request_s(self, warm_up: Sequence[Record]) -> float:
        """How long one of the workload's requests takes, judging by the warm-up, whose answers may be shorter."""

        def at_full_length_s(record: Record) -> float:
            decode_s = (record.last_s or 0) - (record.first_s or 0)
            longer = self.workload.output_tokens / record.asked_output_tokens if record.asked_output_tokens else 1
            return record.end_s - record.start_s + (longer - 1) * decode_s

        return median(map(at_full_length_s, warm_up)) if warm_up else 0

    def schedule(
        self, workload: Workload, load: Load, requests: int | None, duration_s: float | None = None
    ) -> Schedule:
        """Its prompts follow all that were sent before, and share nothing with those in the server's cache."""
        first = self.prompts_sent if workload.prompts else self.synthetic_sent
        workload = replace(workload, cache_salt=secrets.token_hex(8))
        return Schedule(workload, load, first, requests, duration_s, self.spec.gap_cv, self.spec.think_time)

    def mark_as_sent(self, schedule: Schedule, conversations: int) -> None:
        if schedule.workload.prompts:
            self.prompts_sent = max(self.prompts_sent, schedule.first + conversations)
        else:
            self.synthetic_sent = max(self.synthetic_sent, schedule.first + conversations)

    def completed_record(self, finished: FinishedRequest) -> Record:
        """The record, with the tokenizer's counts where the server gave none, and the check of its answer."""
        if self.tokenizer:
            finished.count(self.tokenizer, self.server.endpoint.kind)
        if finished.to_check:
            fields = self.server.endpoint.fields_with(finished.fields or {})
            finished.record.answer_outcome = outcome_of(finished.to_check, fields, finished.record.finish_reason)
        return finished.record

    def _schedule_of_point(self, load: Load, length: PointLength, request_s: float) -> Schedule:
        schedule = self.schedule(self.workload, load, length.requests, length.duration_s)
        if not load.rate:
            return schedule
        if self.workload.mean_turns > 1:
            lead_in_s = (self.workload.most_turns - 1) * (self.spec.think_time + _LEAD_IN_SLOWDOWN * request_s)
            schedule = replace(schedule, lead_in_s=lead_in_s)
            if length.until_steady:  # A few conversations offer exactly the rate only if the length is known.
                return replace(schedule, duration_s=stopping.planned_length_s(load.rate, request_s, length.limit_s))
        elif length.until_steady:
            return replace(schedule, period_s=stopping.time_limit_s(request_s, length.limit_s))
        return schedule

    def _run_attempt(
        self,
        schedule: Schedule,
        length: PointLength,
        attempt: PointAttempt,
        should_stop: StopCondition,
        can_add_workers: bool,
    ) -> None:
        patience_s, draining = max(2 * self.spec.timeout, 10), False
        requests = len(self.workload.trace.offsets_s) if self.workload.trace else schedule.requests
        for report in self._send(schedule, attempt.workers, length.drain_s):
            attempt.add(report)
            self.server.check()
            elapsed_s = time.monotonic() - self.pool.origin_s
            seconds = schedule.duration_s or (attempt.stopping_rule.limit_s if attempt.stopping_rule else None)
            share = max(len(attempt.records) / (requests or math.inf), elapsed_s / (seconds or math.inf))
            phase = ": draining" if draining else ": warm-up" if elapsed_s < 0 else ""
            self._show(f"{schedule.load}{phase}", share, attempt)
            if draining:
                continue
            if can_add_workers and not report.done and attempt.worker_is_busy(report.worker):
                draining = attempt.overloaded = True
                self.pool.abort()
                continue
            if attempt.has_only_failed_for(patience_s):  # Such a server is not worth the rest of the point's time.
                attempt.problems.append(f"stopped early: every request failed for {patience_s:g} s")
            if draining := bool(attempt.problems) or should_stop(attempt, elapsed_s):
                self.pool.stop()

    def _send(self, schedule: Schedule, workers: int = 1, drain_s: float | None = None) -> Iterator[WorkerReport]:
        before_s = self.server.under_load_s + schedule.lead_in_s
        job = LoadJob(self.server.endpoint, schedule, self.spec.timeout, min(self.spec.drain, drain_s or math.inf))
        for report in self.pool.run(job, workers):
            self.mark_as_sent(schedule, report.conversations)
            for finished in report.finished:
                end_s = before_s + self.completed_record(finished).end_s
                self.server.under_load_s = max(self.server.under_load_s, end_s)
            yield report

    def _show(self, label: str, share: float, attempt: PointAttempt) -> None:
        self.progress.advance(label, min(share, 1), len(attempt.records), attempt.failed, attempt.in_flight)
