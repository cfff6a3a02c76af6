"""Simulates one load on a model, and gives the figures of its steady state, if it has one."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from labctl.core.engine_model import EngineModel
from labctl.core.results import Load
from labctl.metrics import throughput
from labctl.metrics.columns import Flags, Floats, Timings, known
from labctl.metrics.point_summary import requests_within_slo
from labctl.simulate.capacity import Traffic, in_steady_state
from labctl.simulate.requests import Request, RequestSource
from labctl.simulate.simulation import Simulation, simulate
from labctl.simulate.step_time import slowed
from labctl.workload.conversations import Workload
from labctl.workload.schedule import Schedule

# A simulation sends this many times the conversations that run at once, unless that takes too many requests.
_ROUNDS, _MOST_REQUESTS = 6, 100_000
# Of more engines than this, one is simulated with its share of the load.
_MOST_ENGINES = 8
# Engines sustain a rate if, when they are offered the first multiple of it, they serve the second.
_OFFERED, _SERVED = 1.1, 1.02
# The latencies under N Poisson arrivals are those of a rate that is wrong by up to about this, over the root of N.
_ARRIVAL_NOISE = 2
_THROUGHPUTS = ("requests_per_s", "output_tokens_per_s")


class Outcome(NamedTuple):
    simulation: Simulation
    # By the names of GpuEstimate's fields. Under overload there are no latencies.
    figures: dict[str, float]
    overloaded: bool = False
    # Under a concurrency: the requests that the latencies are of.
    counted: Flags | slice = slice(None)


@dataclass(frozen=True)
class LoadSimulator:
    traffic: Traffic
    gap_cv: float
    slo_s: Mapping[str, float]
    percentile: float
    # How many requests to simulate under a rate, at least.
    requests: int
    # The requests of a trace in their recorded order, if it is replayed.
    trace: RequestSource | None = None
    _offsets_s: dict[tuple[float, int], list[float]] = field(default_factory=dict)

    def outcome(self, model: EngineModel, load: Load, engines: int) -> Outcome:
        if load.concurrency:
            return self._under_concurrency(model, load.concurrency, engines)
        if load.rate:
            return self._overload(model, load.rate, engines) or self._under_rate(model, load.rate, engines)
        return self._under_trace(model, load.value, engines)

    def with_slower_steps(
        self, central: Outcome, model: EngineModel, load: Load, engines: int, factor: float
    ) -> Outcome:
        """The outcome if all the model's times are multiplied by `factor`. `central` is that of the model itself."""
        if load.concurrency and not self.traffic.think_s:  # Every event then moves by the same factor.
            timings = central.simulation.timings
            scaled = Timings(timings.ok, lambda name: timings[name] * (factor if name.endswith("_s") else 1))
            figures = {name: central.figures[name] / factor for name in _THROUGHPUTS}
            return central._replace(figures=figures | self._latencies(scaled, central.counted))
        if not load.rate:
            return self.outcome(slowed(model, factor), load, engines)
        # These arrivals may have been unusually calm or crowded, so the rate moves in the same direction.
        noise = 1 + _ARRIVAL_NOISE * self.gap_cv / math.sqrt(self._rate_requests)
        rate = load.rate * noise if factor > 1 else load.rate / noise
        if factor < 1 and not central.overloaded:
            outcome = self._under_rate(slowed(model, factor), rate, engines)
        else:
            outcome = self.outcome(slowed(model, factor), Load(rate=rate), engines)
        share = load.rate / outcome.figures["requests_per_s"]
        if share < 1 or not outcome.overloaded:
            outcome.figures.update({name: share * outcome.figures[name] for name in _THROUGHPUTS})
        return outcome

    def mean_rate(self, load: Load) -> float | None:
        if load.speed and (span_s := self._trace_arrivals[-1][0]):
            return (len(self._trace_arrivals) - 1) * load.speed / span_s
        return load.rate

    def _overload(self, model: EngineModel, rate: float, engines: int) -> Outcome | None:
        """What the engines serve, if they do not sustain the rate.

        Random arrivals would hide a small overload, so this sends evenly spaced ones, at a slightly higher rate.
        """
        outcome = self._served(model, _OFFERED * rate, engines)
        if (served := outcome.figures["requests_per_s"]) >= _SERVED * rate:
            return None
        # Under a far higher rate, the arrivals end before the mix of requests has settled.
        return self._served(model, 1.3 * served, engines) if served < rate / 2 else outcome

    def _served(self, model: EngineModel, rate: float, engines: int) -> Outcome:
        simulation, share = self._at_rate(model, rate, engines, gap_cv=0, requests=self.requests // 2)
        timings = simulation.timings
        begins_s = timings.start_s[timings["turn"] == 0] + timings.ttft_s[timings["turn"] == 0]
        start_s, end_s = np.quantile(begins_s, [0.4, 0.9])
        return Outcome(simulation, _throughput(timings, start_s, end_s, share), overloaded=True)

    def _under_rate(self, model: EngineModel, rate: float, engines: int) -> Outcome:
        simulation, _ = self._at_rate(model, rate, engines, self.gap_cv, self._rate_requests)
        timings = simulation.timings
        figures = {"requests_per_s": rate, "output_tokens_per_s": rate * float(timings.output_tokens.mean())}
        return Outcome(simulation, figures | self._latencies(timings, in_steady_state(simulation)))

    def _under_concurrency(self, model: EngineModel, concurrency: int, engines: int) -> Outcome:
        simulated = engines if engines <= _MOST_ENGINES else 1
        streams, workload = math.ceil(concurrency * simulated / engines), self.traffic.source.workload
        lengths_vary = workload.input_stddev or workload.output_stddev or workload.prompts or workload.trace
        count = max(_ROUNDS * streams, self.requests // 2 if lengths_vary else 0)
        count = min(count, max(3 * streams, _MOST_REQUESTS))
        arrivals = ((None, self._conversation(number, engines // simulated)) for number in range(count))
        simulation = simulate(model, arrivals, replicas=simulated, concurrency=streams, think_s=self.traffic.think_s)
        timings = simulation.timings
        window = throughput.steady_window(timings, Load(concurrency=streams), saturated=False)
        # The first round begins all at once, and the last one ends with fewer streams.
        counted = (timings["conversation"] >= streams) & (timings["conversation"] < count - streams)
        figures = _throughput(timings, window.start_s, window.end_s, streams / concurrency)
        return Outcome(simulation, figures | self._latencies(timings, counted), counted=counted)

    def _under_trace(self, model: EngineModel, speed: float, engines: int) -> Outcome:
        arrivals = ((offset_s / speed, turns) for offset_s, turns in self._trace_arrivals)
        simulation = simulate(model, arrivals, replicas=engines)
        timings = simulation.timings
        # A queue that only a peak of the trace causes is part of its latencies.
        rate = self.mean_rate(Load(speed=speed))
        overloaded = bool(rate and throughput.queue_grew(timings) and self._overload(model, rate, engines))
        window = throughput.steady_window(timings, Load(speed=speed), overloaded)
        figures = _throughput(timings, window.start_s, window.end_s, 1) if window.steady else {}
        return Outcome(simulation, figures | ({} if overloaded else self._latencies(timings, timings.ok)), overloaded)

    def _at_rate(
        self, model: EngineModel, rate: float, engines: int, gap_cv: float, requests: int
    ) -> tuple[Simulation, float]:
        """Also returns the share of the load that was simulated."""
        # Engines depend on each other only through the turns of conversations.
        simulated = engines if self._turns > 1 and engines <= _MOST_ENGINES else 1
        stride = engines // simulated
        # A round-robin router gives an engine every Nth request, so its gaps are sums of N gaps.
        gap_cv, rate = gap_cv / math.sqrt(stride), rate / stride
        turns, think_s = (self._turns, self.traffic.think_s) if stride == 1 else (1, 0)
        while True:
            conversations = [self._conversation(number, stride) for number in range(math.ceil(requests / self._turns))]
            if turns < self._turns:  # It gets single turns of many conversations.
                conversations = [[request] for each in conversations for request in each]
                random.Random(0).shuffle(conversations)
            gap_s = sum(map(len, conversations)) / len(conversations) / rate
            offsets_s = (each * gap_s for each in self._unit_offsets_s(gap_cv, len(conversations)))
            simulation = simulate(
                model, zip(offsets_s, conversations, strict=True), replicas=simulated, think_s=think_s
            )
            at_once = simulation.most_running * simulated + rate * think_s
            needed = min(math.ceil(_ROUNDS * at_once * turns), _MOST_REQUESTS)
            if requests >= needed:
                return simulation, 1 / stride
            requests = min(2 * needed, _MOST_REQUESTS)

    def _conversation(self, number: int, stride: int) -> Sequence[Request]:
        """For an engine that gets one in `stride` of the requests, and so does not have a conversation's history."""
        if stride == 1:
            return self.traffic.conversation(number)
        turns = self.traffic.conversation(number * stride + number % stride)
        return [each._replace(shared=turns[0].shared, history=None) for each in turns]

    def _unit_offsets_s(self, gap_cv: float, count: int) -> list[float]:
        """The times of `count` arrivals, at one a second."""
        if (key := (gap_cv, count)) not in self._offsets_s:
            single_turns = Workload(self.traffic.source.workload.seed, input_tokens=1, output_tokens=1)
            schedule = Schedule(single_turns, Load(rate=1), requests=count, gap_cv=gap_cv)
            self._offsets_s[key] = [each.offset_s or 0 for each in schedule]
        return self._offsets_s[key]

    @property
    def _rate_requests(self) -> int:
        """Bursts are few, so it takes more requests to see enough of them."""
        return round(self.requests * min(max(self.gap_cv, 1), 5))

    @cached_property
    def _turns(self) -> float:
        return self.traffic.source.workload.mean_turns

    @cached_property
    def _trace_arrivals(self) -> list[tuple[float, list[Request]]]:
        assert self.trace and self.trace.workload.trace
        return [(each, self.trace.conversation(row)) for row, each in enumerate(self.trace.workload.trace.offsets_s)]

    def _latencies(self, timings: Timings, counted: Flags | slice) -> dict[str, float]:
        figures = {}
        for name in ("ttft", "tpot", "e2e"):
            if len(values_s := known(timings.latency_s(name)[counted])):
                figures[f"{name}_ms"], figures[f"{name}_tail_ms"] = _percentiles_ms(values_s, self.percentile)
        if self.slo_s:
            figures["slo_attainment"] = float(requests_within_slo(timings, self.slo_s)[counted].mean())
        return figures


def _percentiles_ms(values_s: Floats, percentile: float) -> list[float]:
    return list((1000 * np.percentile(values_s, [50, percentile])).tolist())


def _throughput(timings: Timings, start_s: float, end_s: float, share: float) -> dict[str, float]:
    amounts = {"requests_per_s": np.ones(len(timings)), "output_tokens_per_s": timings.output_tokens}
    return {
        name: float(throughput.rates_between(timings, np.array([start_s, end_s]), each)[0]) / share
        for name, each in amounts.items()
    }
