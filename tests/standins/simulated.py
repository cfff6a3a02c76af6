"""Servers on a virtual clock, whose true capacity a long simulation gives."""

import heapq
import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from labctl.metrics.columns import Timings


@dataclass(frozen=True)
class Slots:
    """A request waits for a slot, and is then served at a fixed pace."""

    slots: int
    ttft_s: float
    gap_s: float
    # How much a request's pace varies, for no reason that a client can see.
    noise: float = 0

    def serve(self, start_s, inputs, outputs, generator):
        paces = np.exp(generator.normal(0, self.noise, len(start_s)))
        decode_s, free_s, first_s = self.gap_s * (outputs - 1) * paces, [0.0] * self.slots, []
        for due_s, rest_s in zip(start_s.tolist(), decode_s.tolist(), strict=True):
            first_s.append(max(due_s, free_s[0]) + self.ttft_s)
            heapq.heapreplace(free_s, first_s[-1] + rest_s)
        return np.array(first_s), first_s + decode_s


@dataclass(frozen=True)
class Batching:
    """Continuous batching with chunked prefill: each step takes longer the more it holds."""

    step_s: float
    sequence_s: float
    prompt_token_s: float
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048

    def serve(self, start_s, inputs, outputs, generator):
        due_s, left, outputs, count = [*start_s.tolist(), math.inf], inputs.tolist(), outputs.tolist(), len(start_s)
        first_s, last_s, waiting, decoding = np.zeros(count), np.zeros(count), deque(), []
        now_s = arrived = step = 0
        while arrived < count or waiting or decoding:
            if not (waiting or decoding):
                now_s = max(now_s, due_s[arrived])
            while due_s[arrived] <= now_s:
                waiting.append(arrived)
                arrived += 1
            room, begun, tokens, steps = self.max_num_batched_tokens - len(decoding), [], 0, 1
            while waiting and tokens < room and len(decoding) + len(begun) < self.max_num_seqs:
                taken = min(left[waiting[0]], room - tokens)
                tokens, left[waiting[0]] = tokens + taken, left[waiting[0]] - taken
                if not left[waiting[0]]:
                    begun.append(waiting.popleft())
            each_s = self.step_s + self.sequence_s * len(decoding) + self.prompt_token_s * tokens
            if not tokens:  # Nothing changes until a request comes or goes.
                steps = math.ceil(min(decoding[0][0] - step, (due_s[arrived] - now_s) / each_s))
            now_s, step = now_s + steps * each_s, step + steps
            for request in begun:
                first_s[request] = now_s
                heapq.heappush(decoding, (step + outputs[request] - 1, request))
            while decoding and decoding[0][0] <= step:
                last_s[heapq.heappop(decoding)[1]] = now_s
        return first_s, last_s


@dataclass(frozen=True)
class Case:
    server: Slots | Batching
    slo: dict
    input_tokens: int = 512
    output_tokens: int = 32
    # The standard deviation of the lengths, as a share of their mean. As in a workload, they are clipped.
    spread: float = 0
    percentile: float = 95
    # If false, an answer is one document with no first token and no output tokens, as for embeddings.
    streams: bool = True

    def requests(self, rate, count, generator):
        most = min(3 * self.spread, 0.97)
        shares = 1 + np.clip(generator.normal(0, self.spread, (2, count)), -most, most)
        lengths = np.rint(shares * [[self.input_tokens], [self.output_tokens]]).clip(1).astype(int)
        return np.cumsum(generator.exponential(1 / rate, count)), *lengths

    def timings(self, requests, seed):
        start_s, inputs, outputs = requests
        first_s, last_s = self.server.serve(*requests, np.random.default_rng(seed))
        columns = {"start_s": start_s, "first_s": first_s, "last_s": last_s, "end_s": last_s}
        columns |= {"input_tokens": inputs, "output_tokens": outputs}
        columns |= {"first_answer_s": first_s, "hidden_tokens": np.zeros(len(start_s))}
        if not self.streams:
            columns |= dict.fromkeys(("first_s", "first_answer_s", "output_tokens"), np.full(len(start_s), np.nan))
        return Timings(np.ones(len(start_s), bool), columns.__getitem__)

    def true_capacity(self, count=400_000, low=0.1, high=5000):
        """By bisection, on one long sequence of arrivals at each rate."""
        while high > 1.003 * low:
            rate = math.sqrt(low * high)
            some = count if high < 1.5 * low else count // 20
            start_s, *lengths = self.requests(rate, some, np.random.default_rng(1))
            timings = self.timings((start_s * some / rate / start_s[-1], *lengths), 2)
            missed = np.any([timings.latencies_s[name] > limit for name, limit in self.slo.items()], axis=0)
            keeps_up = timings.end_s.max() < 1.005 * timings.start_s[-1] + 2 * timings.e2e_s[:100].max()
            low, high = (rate, high) if 100 * (1 - missed.mean()) >= self.percentile and keeps_up else (low, rate)
        return low


class VirtualClock:
    """Sends a search's probes to a case's server."""

    stalls_s = ()

    def __init__(self, case, seed):
        self.case, self.seeds, self.now_s = case, np.random.SeedSequence(seed), 0.0

    def next_generator(self):
        """As in a real search, a probe's arrivals depend only on the seed and on its number."""
        return np.random.default_rng(self.seeds.spawn(1)[0])

    def send_one_at_a_time(self, count):
        generator = self.next_generator()
        _, *lengths = self.case.requests(1, count, generator)
        timings = self.case.timings((np.arange(count) * 200, *lengths), generator.integers(2**32))
        self.now_s += timings.e2e_s.sum()
        return timings

    def send(self, probe):
        generator = self.next_generator()
        requests = self.case.requests(probe.rate, int(probe.rate * probe.duration_s * 1.5) + 50, generator)
        start_s, seed = requests[0] - requests[0][0], generator.integers(2**32)
        requests = start_s, *requests[1:]
        whole = self.case.timings(requests, seed)
        missed = np.any([whole.latencies_s[name] > limit for name, limit in self.case.slo.items()], axis=0)
        ticks_s = np.arange(0.1, probe.duration_s + 0.2, 0.1)
        counts = (np.searchsorted(np.sort(times_s), ticks_s) for times_s in (start_s, whole.end_s, whole.end_s[missed]))
        stop_s = next(
            tick_s
            for tick_s, sent, finished, misses in zip(ticks_s, *counts, strict=True)
            if probe.should_stop(tick_s, finished, misses, sent - finished)
        )
        timings = self.case.timings([each[start_s < stop_s] for each in requests], seed)
        # A real probe also takes about this long to start and to store.
        self.now_s += max(stop_s, timings.end_s.max()) + 0.3
        return timings
