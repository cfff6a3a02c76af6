"""Sends a load to simulated replicas behind a round-robin router, as the load generator sends it to real ones."""

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np

from labctl.core.engine_model import EngineModel
from labctl.core.records import Record
from labctl.metrics.columns import Floats, Timings
from labctl.simulate.requests import Request, RequestSource
from labctl.simulate.scheduler import BatchingReplica, Job
from labctl.simulate.step_time import curve_s
from labctl.workload.schedule import Schedule

# When a conversation begins, and its turns. Under a concurrency the time is None.
Arrival = tuple[float | None, Sequence[Request]]

_JOB_FIELDS = {
    "start_s": "start_s", "first_s": "first_s", "first_answer_s": "first_s", "last_s": "last_s", "end_s": "last_s",
    "conversation": "conversation", "turn": "turn", "cached_tokens": "cached_tokens",
    "input_tokens": "request.input_tokens", "output_tokens": "request.output_tokens",
}  # fmt: skip


@dataclass(frozen=True)
class Simulation:
    # In order of start.
    jobs: list[Job]
    preemptions: int
    # In the busiest replica.
    most_running: int
    most_context_tokens: int

    def records(self) -> list[Record]:
        """The records that a measurement would give, without the times of single tokens."""
        values = attrgetter(*_JOB_FIELDS.values())
        return [Record(**dict(zip(_JOB_FIELDS, values(job), strict=True))) for job in self.jobs]

    @cached_property
    def timings(self) -> Timings:
        """The same as `RecordColumns(self.records())`, but quicker."""

        def column(field: str) -> Floats:
            if field not in _JOB_FIELDS:
                return np.zeros(len(self.jobs))
            return np.fromiter(map(attrgetter(_JOB_FIELDS[field]), self.jobs), np.float64, len(self.jobs))

        return Timings(np.ones(len(self.jobs), dtype=bool), column)


class _QueueReplica:
    """A plain queue: each request waits for a slot, and is then served at a fixed pace."""

    is_busy, now_s = False, math.inf
    preemptions = most_context_tokens = 0

    def __init__(self, model: EngineModel) -> None:
        self.finished: list[Job] = []
        self.most_running = 0
        self._model, self._token_s = model, float(curve_s(model.step.tokens_s, 1))
        self._ends_s: list[float] = []
        self._latest_begin_s = -math.inf

    def add(self, job: Job) -> None:
        model, ends_s, begin_s = self._model, self._ends_s, max(job.start_s, self._latest_begin_s)
        while ends_s and (ends_s[0] <= begin_s or len(ends_s) >= (model.max_num_seqs or math.inf)):
            begin_s = max(begin_s, heapq.heappop(ends_s))
        job.first_s = self._latest_begin_s = begin_s
        job.last_s = begin_s + self._token_s * (job.request.output_tokens - 1)
        heapq.heappush(ends_s, job.last_s + _outside_s(model, job))
        self.most_running = max(self.most_running, len(ends_s))
        self.finished.append(job)

    def advance(self, until_s: float, pause_on_finish: bool) -> None:
        """A job's times are known as soon as it is added."""


def _outside_s(model: EngineModel, job: Job) -> float:
    return model.request_s + model.input_token_s * job.request.input_tokens


def simulate(
    model: EngineModel,
    arrivals: Iterable[Arrival],
    *,
    replicas: int = 1,
    concurrency: int | None = None,
    think_s: float = 0,
    stop_s: float = math.inf,
) -> Simulation:
    """`arrivals` must be in order. No request starts after `stop_s`, and all that have started are finished."""
    servers = [BatchingReplica(model) if model.batches else _QueueReplica(model) for _ in range(replicas)]
    router, upcoming, order = itertools.cycle(servers), enumerate(arrivals), itertools.count()
    due: list[tuple[float, int, Job]] = []
    jobs: list[Job] = []
    turns_of: dict[int, Sequence[Request]] = {}

    def queue(job: Job) -> None:
        if job.start_s < stop_s:
            heapq.heappush(due, (job.start_s, next(order), job))

    def begin_conversation(free_s: float) -> None:
        for number, (start_s, turns) in itertools.islice(upcoming, 1):
            if len(turns) > 1:
                turns_of[number] = turns
            queue(Job(turns[0], free_s if start_s is None else start_s, number, 0))

    def on_finished(job: Job) -> None:
        outside_s = _outside_s(model, job)
        job.first_s += outside_s
        job.last_s += outside_s
        if job.turn + 1 < len(turns := turns_of.get(job.conversation, ())):
            queue(Job(turns[job.turn + 1], job.last_s + think_s, job.conversation, job.turn + 1))
        elif concurrency:
            begin_conversation(job.last_s)

    for _ in range(concurrency or 1):
        begin_conversation(0)
    while True:
        next_s, has_feedback = due[0][0] if due else math.inf, bool(concurrency or turns_of)
        if behind := [each for each in servers if each.now_s < next_s and each.is_busy]:
            if has_feedback and len(behind) > 1:
                # An answer from one replica can lead to a request for another, so none may run far ahead.
                behind.sort(key=attrgetter("now_s"))
                next_s = min(next_s, math.nextafter(behind[1].now_s + (0 if concurrency else think_s), math.inf))
            (server := behind[0]).advance(next_s, has_feedback)
        elif due:
            jobs.append(job := heapq.heappop(due)[2])
            (server := next(router)).add(job)
            if not (concurrency or job.turn):
                begin_conversation(0)
        else:
            break
        while server.finished:
            on_finished(server.finished.pop())
    return Simulation(
        jobs,
        sum(each.preemptions for each in servers),
        max(each.most_running for each in servers),
        max(each.most_context_tokens for each in servers),
    )


def simulate_schedule(model: EngineModel, schedule: Schedule, source: RequestSource, replicas: int = 1) -> Simulation:
    """The schedule must end by itself. As in a measurement, the requests of its lead-in are left out."""
    arrivals = ((each.offset_s, source.conversation(each.number, schedule.first)[: each.turns]) for each in schedule)
    concurrency, stop_s = schedule.load.concurrency, schedule.duration_s or math.inf
    result = simulate(
        model, arrivals, replicas=replicas, concurrency=concurrency, think_s=schedule.think_s, stop_s=stop_s
    )
    result.jobs[:] = [job for job in result.jobs if job.start_s >= 0]
    return result
