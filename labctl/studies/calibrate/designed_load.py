"""The load of a calibration. Each stage is planned with the model that the stages before it gave.

1. A few lone requests show the speed of an idle engine, and whether it caches prefixes.
2. Growing bursts of short prompts show what decoding requests cost, and how many may run at once.
3. Growing bursts of long prompts show what prompts and contexts cost, and the size of the KV cache.
4. Poisson arrivals of mixed lengths show steps that are partly full. Their second half is held out, to check the fit.

Answers are short throughout, so a calibration takes no longer where real requests take a minute.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from labctl.core.engine_model import Calibration, Coverage, EngineModel, StepTime
from labctl.simulate.fit import fit
from labctl.simulate.replay import MeasuredLoad
from labctl.simulate.requests import Request, RequestSource
from labctl.simulate.simulation import Simulation, simulate
from labctl.simulate.step_time import curve_s, decode_step_s, slowed
from labctl.workload.conversations import Trace

# The shares of the time by which the two kinds of burst must be over, and the share that is planned at all.
_SHORT_BURSTS_UNTIL, _LONG_BURSTS_UNTIL, _PLANNED = 0.22, 0.68, 0.9
_LONGEST_MIXED_S = 40
_MOST_RUNNING = 512
# It takes several full steps to show how many tokens a step holds.
_FEWEST_BURST_TOKENS = 25_000
# The requests of a burst are this far apart, so that they queue in the engine and not in its HTTP server.
_BURST_GAP_S = 0.005
# The answers of a burst end over this many steps, in which the batch shrinks through all its sizes.
_ENDING_STEPS = 32
# The mixed arrivals use this share of what the engine can do, at no more than this rate.
_MIXED_USE, _MOST_MIXED_PER_S = 0.6, 50

# Given a model: how many requests must be seen to run at once, and how many tokens their contexts must hold.
# Zeros mean that the calibration would be of no use.
Needs = Callable[[EngineModel], tuple[float, float]]


class Sender(Protocol):
    # The workload that the calibration is for, the server's context if it is known, and its known settings.
    source: RequestSource
    context_tokens: int | None
    settings: Mapping[str, Any]

    def say(self, message: str) -> None: ...

    def send_trace(self, trace: Trace, limit_s: float, one_at_a_time: bool = False) -> MeasuredLoad:
        """Requests that have not ended after `limit_s` fail."""


class _NoModelError(Exception):
    """The server cannot be modelled. The text says why."""


def calibrate(
    sender: Sender, limit_s: float, needs: Needs = lambda _: (math.inf, math.inf)
) -> tuple[Calibration, list[MeasuredLoad]]:
    """Returns the calibration, and the loads that it was fitted to and checked on."""
    design = _Design(sender, limit_s, needs)
    try:
        design.send_all()
    except _NoModelError as error:
        design.result.problem = str(error)
    design.result.seconds = design.elapsed_s
    return design.result, design.loads


class _Design:
    def __init__(self, sender: Sender, limit_s: float, needs: Needs) -> None:
        self._sender, self._limit_s, self._needs = sender, limit_s, needs
        # The time under load so far. It leaves out the fitting, so that a slow client gets the same load.
        self.elapsed_s = 0.0
        self.loads: list[MeasuredLoad] = []
        self._settings, self._random = dict(sender.settings), np.random.default_rng(0)
        requests = [each for index in range(200) for each in sender.source.conversation(index)]
        inputs, outputs = np.array([each[:2] for each in requests]).T
        self._input, self._output = float(inputs.mean()), float(outputs.mean())
        self._short = sender.source.workload.template_tokens + 12
        # If the server does not tell its context, only the workload's own requests are known to fit.
        self._context = sender.context_tokens or (inputs + outputs).max() * (
            1 if sender.source.has_exact_lengths else 0.7
        )
        nothing = Coverage(shortest_input=0, longest_input=0, running=0, context_tokens=0)
        self.result = Calibration(
            model=EngineModel(step=StepTime(tokens_s=[]), max_num_batched_tokens=1), covered=nothing
        )

    def send_all(self) -> None:
        self._sender.say("Calibrating: single requests")
        self._send_lone_requests()
        if not self._needs(slowed(self.result.model, 0.7))[0]:
            raise _NoModelError("it was given up, because even a lone request is far too slow")
        self._sender.say("Calibrating: bursts of short prompts")
        self._send_short_bursts()
        self._sender.say("Calibrating: bursts of long prompts")
        self._send_long_bursts()
        self._sender.say("Calibrating: mixed arrivals")
        self._send_mixed_arrivals()

    def _send_lone_requests(self) -> None:
        long = int(np.clip(self._input, 256, 1024))
        self._send(self._trace([0] * 4, [self._short, self._short, self._short, long], [4, 4, 8, 2]))
        self.loads.clear()  # That was the warm-up.
        trace = self._trace([0] * 3, [self._short, long, long], [16, 2, 2])
        self._send(dataclasses.replace(trace, blocks=[[], [0], [0]], block_tokens=long), one_at_a_time=True)
        records = self.loads.pop().records
        short_s, new_s, repeated_s = ((each.first_s or 0) - each.start_s for each in records)
        is_quicker = repeated_s - short_s < (new_s - short_s) / 2 and repeated_s < 0.8 * new_s
        self._settings.setdefault("enable_prefix_caching", bool(records[2].cached_tokens or is_quicker))
        self.loads.append(MeasuredLoad(records[:2]))
        # The first model is meant to be slow: a decoding request costs as much as two prompt tokens.
        step_s = max(1e-4, (records[0].end_s - (records[0].first_s or 0)) / max(1, (records[0].output_tokens or 0) - 1))
        token_s = max(new_s - short_s, 0) / max(1, trace.input_tokens[1] - self._short)
        step = StepTime(tokens_s=[(0, step_s), (1, step_s + token_s)], decoding_s=[(0, 0), (1, token_s)])
        self.result.model = EngineModel(step=step, max_num_batched_tokens=2048, request_s=max(0, short_s - step_s))

    def _send_short_bursts(self) -> None:
        count, wanted = 8, float(_MOST_RUNNING)
        while sent := self._send_burst(count, self._short, self._short + 16, _SHORT_BURSTS_UNTIL):
            if sent > 8:  # Before that, the model knows too little to say what is needed.
                wanted = min(self._needs(self.result.model)[0], self._settings.get("max_num_seqs") or _MOST_RUNNING)
            running = self.result.covered.running
            if running < 0.75 * sent and not self.result.model.max_num_seqs and sent > 8:
                self.loads.pop()  # The HTTP server held these requests up, so they do not show the engine.
                self._refit()
            if sent < count or sent >= wanted or running < 0.75 * sent or running == self.result.model.max_num_seqs:
                break
            count = math.ceil(min(4 * count, 1.1 * wanted, _MOST_RUNNING))

    def _send_long_bursts(self) -> None:
        shortest, longest = max(self._short, self._input / 3), max(3 * self._input, 512)
        count = 6
        while sent := self._send_burst(count, shortest, longest, _LONG_BURSTS_UNTIL):
            model, held = self.result.model, self.result.covered.context_tokens
            wanted = min(max(self._needs(model)[1], _FEWEST_BURST_TOKENS), 0.9 * (model.cache_tokens or math.inf))
            slots = model.max_num_seqs or self.result.covered.running
            if sent < count or held >= wanted or not model.batches or (sent >= slots and shortest >= longest / 2):
                break
            if sent >= slots:  # Only longer prompts can fill the cache further.
                shortest = longest / 2
            mean = float(np.mean(self.loads[-1].columns["input_tokens"]))
            count = max(4, math.ceil(min(1.25 * wanted / mean, 25 * count, 1.2 * slots)))

    def _send_burst(self, count: int, shortest: float, longest: float, until_share: float) -> int:
        """Sends as many of these requests as there is time for, and returns how many that was."""
        model = self.result.model
        left_s = until_share * self._limit_s - self.elapsed_s
        for size in (round(count * 0.8**shrunk) for shrunk in range(30)):
            if size < count and size < max(4, count / 10):
                break
            # One short request goes ahead, because only a running stream shows the steps that compute the others.
            ahead_s = model.request_s + 3 * max(
                decode_step_s(model.step, 1), float(curve_s(model.step.tokens_s, self._short))
            )
            starts_s = np.append(0, ahead_s + np.arange(size - 1) * _BURST_GAP_S)
            inputs = np.append(self._short, self._random.permutation(np.geomspace(shortest, longest, size - 1)))
            # No answer may end before the last prompt is computed, or they would never all run at once.
            held = min(inputs.sum(), model.cache_tokens or math.inf)
            steps = held / model.max_num_batched_tokens + 1.5 * starts_s[-1] / decode_step_s(model.step, size)
            steps = 4 + steps * min(1, 2 * (model.max_num_seqs or size) / size)
            trace = self._trace(starts_s, inputs, steps + self._random.permutation(np.linspace(4, _ENDING_STEPS, size)))
            if self._simulate(trace).timings.end_s.max() <= left_s:
                self._send(trace)
                self._refit()
                return size
        return 0

    def _send_mixed_arrivals(self) -> None:
        left_s = min(_PLANNED * self._limit_s - self.elapsed_s, _LONGEST_MIXED_S, self._limit_s / 2)
        step_s = decode_step_s(self.result.model.step, 1)
        output = float(np.clip(left_s / 16 / step_s, 6, max(8, self._output)))
        inputs = self._input / 3 * 6 ** self._random.random(2000)
        outputs = self._random.uniform(0.5, 1.5, 2000) * output
        at_once = self._simulate(self._trace(np.zeros(300), inputs[:300], outputs[:300])).timings
        rate = min(_MIXED_USE * 300 / at_once.end_s.max(), _MOST_MIXED_PER_S)
        if not self.result.model.max_num_seqs:  # A limit may lie just above what was seen.
            request_s = 2 * output * step_s + self.result.model.request_s
            rate = min(rate, max(_MIXED_USE * self.result.covered.running / request_s, 12 / left_s))
        count = int(rate * 0.7 * left_s)
        if count < 4:
            raise _NoModelError(f"the server is too slow to be calibrated in {self._limit_s:.0f} s; raise --time-limit")
        starts_s = np.sort(self._random.uniform(0, 0.7 * left_s, count))
        self._send(self._trace(starts_s - starts_s[0], inputs[:count], outputs[:count]))
        self.loads[-1] = dataclasses.replace(self.loads[-1], fit_until_s=float(starts_s[count // 2] - starts_s[0]))
        self._refit()

    def _trace(self, starts_s: ArrayLike, inputs: ArrayLike, outputs: ArrayLike) -> Trace:
        """With the lengths cut to what the context holds."""
        room = self._context - 2
        answers = np.clip(outputs, 2, max(2, room - self._short))
        answers = np.minimum(answers, np.maximum(room / 2, room - np.asarray(inputs))).astype(int)
        prompts = np.maximum(np.minimum(inputs, room - answers), self._short).astype(int)
        return Trace(np.asarray(starts_s, dtype=float).tolist(), prompts.tolist(), answers.tolist())

    def _simulate(self, trace: Trace) -> Simulation:
        requests = map(Request, trace.input_tokens, trace.output_tokens)
        return simulate(self.result.model, ((s, [each]) for s, each in zip(trace.offsets_s, requests, strict=True)))

    def _send(self, trace: Trace, one_at_a_time: bool = False) -> None:
        load = self._sender.send_trace(trace, self._limit_s - self.elapsed_s - 1, one_at_a_time)
        self.elapsed_s += max((each.end_s for each in load.records), default=0)
        if failed := [each for each in load.records if each.cause and each.cause != "unfinished"]:
            message = (failed[0].message or "").rstrip(".")
            raise _NoModelError(f"{len(failed)} of {len(load.records)} requests failed: {message}")
        if len(load.records) < len(trace.offsets_s) or not load.columns.ok.all():
            raise _NoModelError(f"the load was not served within {self._limit_s:.0f} s; raise --time-limit")
        self.loads.append(load)

    def _refit(self) -> None:
        self.result = fit(self.loads, self._settings)
