"""Sends one run's load to its server, job after job, so that no two jobs share a prompt."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

from labctl.core.records import Record
from labctl.core.results import Load
from labctl.measure.loadgen.exchange import Finished
from labctl.measure.loadgen.pacer import Job
from labctl.measure.loadgen.pool import Pool
from labctl.measure.loadgen.worker import Report
from labctl.serving.server import Server
from labctl.spec.spec import Spec
from labctl.workload.conversations import Workload
from labctl.workload.schedule import Schedule
from labctl.workload.tokenizer import Tokenizer

_GAP_CV = {"constant": 0.0, "poisson": 1.0}


@dataclass
class Driver:
    spec: Spec
    server: Server
    pool: Pool
    tokenizer: Tokenizer | None
    # Synthetic conversations and the user's prompts are counted apart: a warm-up uses up none of the latter.
    synthetic_sent: int = 0
    prompts_sent: int = 0
    under_load_s: float = 0.0

    def schedule(self, workload: Workload, load: Load, requests: int | None, duration_s: float | None) -> Schedule:
        """It begins after all that has been sent, and shares nothing with that in the server's cache."""
        spec = self.spec
        first = self.prompts_sent if workload.prompts else self.synthetic_sent
        gap_cv = _GAP_CV.get(spec.arrivals, spec.burstiness)
        workload = replace(workload, cache_salt=secrets.token_hex(8))
        return Schedule(workload, load, first, requests, duration_s, gap_cv, spec.think_time)

    def used(self, schedule: Schedule, conversations: int) -> None:
        if schedule.workload.prompts:
            self.prompts_sent = max(self.prompts_sent, schedule.first + conversations)
        else:
            self.synthetic_sent = max(self.synthetic_sent, schedule.first + conversations)

    def counted(self, finished: Finished) -> Record:
        """With the tokenizer's counts, where the server gave none."""
        if self.tokenizer:
            finished.count(self.tokenizer, self.server.endpoint.chat)
        return finished.record

    def send(self, schedule: Schedule, workers: int = 1) -> Iterator[Report]:
        job = Job(self.server.endpoint, schedule, self.spec.timeout, self.spec.drain)
        before_s = self.under_load_s + schedule.lead_in_s
        for report in self.pool.run(job, workers):
            self.used(schedule, report.conversations)
            for finished in report.finished:
                self.under_load_s = max(self.under_load_s, before_s + self.counted(finished).end_s)
            yield report

    def send_one(self, workload: Workload) -> Record:
        """A trial request, which counts for nothing."""
        prompts_sent = self.prompts_sent
        reports = list(self.send(self.schedule(workload, Load(concurrency=1), requests=1, duration_s=None)))
        self.prompts_sent = prompts_sent
        self.server.check()
        return next(finished.record for report in reports for finished in report.finished)
