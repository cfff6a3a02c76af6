"""One replica of an engine, on a virtual clock. The rules are those of vLLM's scheduler.

In each step, every running request that has its prompt behind it gets one token. What is left of the step's token
budget goes to prompts, in order of arrival. A request starts only if its whole prompt fits into the KV cache. When the
cache is full, the request that started last is preempted, and later computes its tokens again.

Steps in which only decoding happens are summed in closed form, so a request costs a few iterations whatever its length.
"""

import functools
import heapq
import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from labctl.core.engine_model import EngineModel
from labctl.simulate.prefix_cache import PrefixCache
from labctl.simulate.requests import BLOCK_TOKENS, Request
from labctl.simulate.step_time import curve_s

# A larger token budget is never filled, and would only make the table of step times long.
_MAX_BATCH_TOKENS = 2**18


@dataclass(slots=True, eq=False)
class Job:
    """A request on its way through a replica."""

    request: Request
    start_s: float
    conversation: int
    turn: int
    first_s: float = 0
    last_s: float = 0
    cached_tokens: int = 0
    # The answer's tokens so far, as of the last time that it began or stopped decoding.
    generated: int = 0
    # The tokens that it must compute before it can decode. It is 0 while it waits for a place, too.
    uncomputed: int = 0
    # After a preemption: how many of its tokens are still in the cache.
    kept_tokens: float = 0
    first_step: int = 0
    # The step in which it ends, while it decodes.
    last_step: int | None = None


@functools.lru_cache(maxsize=8)
def _table_s(curve: tuple[tuple[int, float], ...], size: int) -> list[float]:
    return list(curve_s(list(curve), np.arange(size + 1)).tolist())


class BatchingReplica:
    def __init__(self, model: EngineModel) -> None:
        self.now_s = -math.inf
        # The caller empties this.
        self.finished: list[Job] = []
        self.preemptions = self.most_running = self.most_context_tokens = 0
        self._model, self._cache = model, PrefixCache()
        self._budget = min(model.max_num_batched_tokens, _MAX_BATCH_TOKENS)
        self._slots = min(model.max_num_seqs or self._budget, self._budget)
        self._cache_tokens = model.cache_tokens or math.inf
        self._tokens_s = _table_s(tuple(model.step.tokens_s), self._budget)
        self._decoding_s = _table_s(tuple(model.step.decoding_s), self._slots)
        # The first of the waiting jobs may be running too, with a part of its prompt computed.
        self._waiting: deque[Job] = deque()
        self._running: dict[Job, None] = {}
        # The decoding jobs, by the step in which they end.
        self._endings: list[tuple[int, int, Job]] = []
        self._step = self._begun = self._decoding = self._context_tokens = self._prefilling_tokens = 0
        self._just_ended = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._running or self._waiting)

    def add(self, job: Job) -> None:
        """Call `advance` up to the job's start first."""
        if self.now_s <= job.start_s:
            self.now_s = job.start_s
        elif self._model.schedules_ahead:  # The next step is planned already.
            job.first_step = self._step + 1
        self._waiting.append(job)

    def advance(self, until_s: float, pause_on_finish: bool) -> None:
        """Runs the steps that begin before `until_s`."""
        step_time, waiting = self._model.step, self._waiting
        while self.now_s < until_s and (waiting or self._running) and not (pause_on_finish and self.finished):
            while (free_tokens := self._free_tokens()) < self._decoding and len(self._running) > 1:
                self._preempt()
            decoding = self._decoding
            prefill, pairs, computed = self._schedule_prompts() if waiting else (0, 0, ())
            step_s = self._tokens_s[prefill + decoding] + self._decoding_s[decoding]
            step_s += (context_s := step_time.context_token_s * self._context_tokens)
            steps = 1
            if prefill:
                step_s += step_time.prefill_s - step_time.context_overlap * context_s
                self.now_s += step_s + step_time.attention_s * pairs
            elif decoding:
                growth_s = step_time.context_token_s * decoding
                steps = self._steps_without_change(free_tokens, until_s - self.now_s, step_s, growth_s)
                self.now_s += steps * (step_s + growth_s * (steps - 1) / 2)
            self._step += steps
            self._context_tokens += steps * decoding
            for job in computed:
                self._begin_decoding(job)
            self._end_jobs()

    def _free_tokens(self) -> float:
        # On average, a request leaves half of a block unused.
        held = self._context_tokens + self._prefilling_tokens + len(self._running) * (BLOCK_TOKENS // 2)
        return self._cache_tokens - held + self._cache.saved_tokens

    def _schedule_prompts(self) -> tuple[int, float, list[Job]]:
        """Returns the step's prompt tokens, their attention pairs, and the jobs whose prompts end in it."""
        waiting, room = self._waiting, self._budget - self._decoding
        prefill, pairs, computed = 0, 0.0, []
        while waiting and prefill < room and ((job := waiting[0]).uncomputed or self._admit(job)):
            chunk = min(job.uncomputed, room - prefill)
            pairs += chunk * (job.request.input_tokens + job.generated - job.uncomputed + chunk / 2)
            prefill += chunk
            job.uncomputed -= chunk
            if not job.uncomputed:
                computed.append(waiting.popleft())
        return prefill, pairs, computed

    def _admit(self, job: Job) -> bool:
        # A step that was planned ahead does not know yet which places the last one freed.
        taken = len(self._running) + (self._just_ended if self._model.schedules_ahead else 0)
        if job.first_step > self._step or taken >= self._slots:
            return False
        request, free_tokens = job.request, self._free_tokens()
        length, cached, held = request.input_tokens + job.generated, 0, 0
        if shares := request.shared and self._model.prefix_caching:
            self._cache.evict(free_tokens)
            cached, held = self._cache.look_up(request.shared)
        if length - held + BLOCK_TOKENS + self._decoding > free_tokens and self._running:
            return False
        if shares:
            self._cache.hold(request.shared)
        cached = max(cached, int(job.kept_tokens), request.cached_tokens)
        cached = min(cached, length - 1) // BLOCK_TOKENS * BLOCK_TOKENS
        job.uncomputed = length - cached
        if not job.generated:
            job.cached_tokens = cached
        self._running[job] = None
        self._prefilling_tokens += length
        return True

    def _steps_without_change(self, free_tokens: float, time_s: float, step_s: float, growth_s: float) -> int:
        """How many steps pass until a job ends or can start, the cache is full, or `time_s` is used up."""
        if self._waiting and (self._just_ended or self._waiting[0].first_step > self._step):
            return 1
        steps = min(self._endings[0][0] - self._step, free_tokens / self._decoding)
        if time_s < steps * (step_s + growth_s * steps / 2):
            base_s = step_s - growth_s / 2
            steps = min(steps, math.ceil(2 * time_s / (base_s + math.sqrt(base_s**2 + 2 * growth_s * time_s))))
        return max(1, int(steps))

    def _begin_decoding(self, job: Job) -> None:
        """The step that ends a prompt also gives a token."""
        length = job.request.input_tokens + job.generated
        if not job.generated:
            job.first_s = self.now_s
        job.generated += 1
        job.last_step = self._step + job.request.output_tokens - job.generated
        self._begun += 1
        heapq.heappush(self._endings, (job.last_step, self._begun, job))
        self._decoding += 1
        self._prefilling_tokens -= length
        self._context_tokens += length + 1

    def _end_jobs(self) -> None:
        endings, self._just_ended = self._endings, 0
        while endings and endings[0][0] <= self._step:
            last_step, _, job = heapq.heappop(endings)
            if job.last_step != last_step:  # It was preempted since.
                continue
            self.most_running = max(self.most_running, self._decoding)
            self.most_context_tokens = max(self.most_context_tokens, self._context_tokens - self._cache.saved_tokens)
            if self._waiting and (first := self._waiting[0]).kept_tokens:
                first.kept_tokens = max(0, min(first.kept_tokens, self._free_tokens()))
            job.last_s, job.generated = self.now_s, job.request.output_tokens
            self._stop_decoding(job)
            self._release(job)
            self._just_ended += 1
            self.finished.append(job)

    def _preempt(self) -> None:
        job = next(reversed(self._running))
        self.preemptions += 1
        if job.last_step is None:
            self._prefilling_tokens -= job.request.input_tokens + job.generated
        else:
            job.generated = job.request.output_tokens - (job.last_step - self._step)
            self._stop_decoding(job)
            self._waiting.appendleft(job)
        if self._model.prefix_caching:  # Its blocks stay in the cache until the others need the room.
            job.kept_tokens = job.request.input_tokens + job.generated - job.uncomputed
        job.uncomputed = 0
        self._release(job)

    def _stop_decoding(self, job: Job) -> None:
        job.last_step = None
        self._decoding -= 1
        self._context_tokens -= job.request.input_tokens + job.generated

    def _release(self, job: Job) -> None:
        del self._running[job]
        request = job.request
        if self._model.prefix_caching and (request.shared or request.history):
            self._cache.release(request.shared, request.history if job.last_s else None)
