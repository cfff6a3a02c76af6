"""An engine on a virtual clock that runs step by step, and whose step time has a shape that labctl's model lacks."""

import dataclasses
from collections import deque

import numpy as np

from labctl.core.records import Record
from labctl.core.results import Load
from labctl.metrics.columns import RecordColumns
from labctl.simulate.replay import MeasuredLoad
from labctl.simulate.requests import RequestSource
from labctl.workload.conversations import Workload
from labctl.workload.schedule import Schedule
from tests.standins.simulated import VirtualClock


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A step is bound by memory or by arithmetic, its batch is padded as for CUDA graphs, and its time is noisy.

    The defaults resemble an 8B model on an RTX 4090.
    """

    weights_s: float = 0.016
    context_token_s: float = 1.4e-7
    token_s: float = 9e-5
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    cache_tokens: int = 41_408
    noise: float = 0.03

    def step_s(self, prefill, decoding, context):
        padded = prefill + (decoding if decoding < 8 else -(-decoding // 8) * 8)
        rooflines = (self.weights_s + self.context_token_s * context) ** 4 + (self.token_s * padded) ** 4
        return rooflines**0.25 + 5e-5 * decoding + (0.002 if prefill else 0)

    def serve(self, start_s, inputs, outputs, generator, with_steps=False):
        due_s, inputs, outputs = start_s.tolist(), inputs.tolist(), outputs.tolist()
        spans, made, left = [[] for _ in due_s], [0] * len(due_s), list(inputs)
        waiting, running, endings, ends_s = deque(), {}, {}, []
        now_s = arrived = context = 0
        noises = np.exp(generator.normal(-(self.noise**2) / 2, self.noise, 4099)).tolist()
        while arrived < len(due_s) or waiting or running:
            if not (waiting or running):
                now_s = max(now_s, due_s[arrived])
            while arrived < len(due_s) and due_s[arrived] <= now_s:
                waiting.append(arrived)
                arrived += 1
            step = len(ends_s)
            while context + len(running) > self.cache_tokens and len(running) > 1:
                request, last_step = running.popitem()
                endings[last_step].remove(request)
                made[request] = outputs[request] - (last_step - step + 1)
                spans[request][-1][1], left[request] = step, inputs[request] + made[request]
                context -= left[request]
                waiting.appendleft(request)
            decoding, prefill, step_context = len(running), 0, context
            context += decoding
            while waiting and len(running) < self.max_num_seqs and prefill + decoding < self.max_num_batched_tokens:
                length = inputs[request := waiting[0]] + made[request]
                if running and context + length + 16 + len(running) > self.cache_tokens:
                    break
                chunk = min(left[request], self.max_num_batched_tokens - prefill - decoding)
                prefill, left[request] = prefill + chunk, left[request] - chunk
                if not left[request]:
                    running[waiting.popleft()] = last_step = step + outputs[request] - made[request] - 1
                    endings.setdefault(last_step, []).append(request)
                    spans[request].append([step, last_step + 1])
                    context += length + 1
            now_s += self.step_s(prefill, decoding, step_context) * noises[step % 4099]
            ends_s.append(now_s)
            for request in endings.pop(step, ()):
                del running[request]
                context -= inputs[request] + outputs[request]
        ends_s = np.array(ends_s) + 0.004
        if with_steps:
            return [np.concatenate([ends_s[int(a) : int(b)] for a, b in each]) for each in spans]
        return ends_s[[int(each[0][0]) for each in spans]], ends_s[[int(each[-1][1]) - 1 for each in spans]]


def slowing(after_s, factor):
    """A course for `Changing`."""
    return [0, after_s, 1e7], [0, after_s, after_s + (1e7 - after_s) / factor]


def stalling(every_s, for_s):
    """A course for `Changing`."""
    return np.cumsum([0, *[every_s - for_s, for_s] * 5000]), np.cumsum([0, *[every_s - for_s, 1e-6] * 5000])


@dataclasses.dataclass(frozen=True)
class Changing:
    """A server whose speed changes. `course` pairs times on the clock with the seconds of work done by then."""

    server: object
    course: tuple
    clock: object = None

    def serve(self, start_s, inputs, outputs, generator, **options):
        now_s = self.clock.now_s if self.clock else 0
        times_s = self.server.serve(np.interp(now_s + start_s, *self.course), inputs, outputs, generator, **options)
        return [np.interp(each, *self.course[::-1]) - now_s for each in times_s]


class VirtualServer(VirtualClock):
    """Takes the loads of a calibration and of a search."""

    def __init__(self, case, seed, course=None, settings=None):
        super().__init__(
            dataclasses.replace(case, server=Changing(case.server, course, self)) if course else case, seed
        )
        self.has_steps = isinstance(case.server, Gpu)
        deviations = case.spread * case.input_tokens, case.spread * case.output_tokens
        self.source = RequestSource(Workload(seed, case.input_tokens, case.output_tokens, *deviations))
        self.context_tokens, self.settings, self.think_s = 32_768, settings or {}, 0
        self.said = []

    @property
    def stalls_s(self):
        clock_s, work_s = map(np.array, getattr(self.case.server, "course", ([0], [0])))
        return list(np.diff(clock_s)[(np.diff(work_s) < 0.001) & (clock_s[1:] < self.now_s)])

    def say(self, message):
        self.said.append(message)

    def send_trace(self, trace, limit_s, one_at_a_time=False):
        rows, records = list(zip(trace.offsets_s, trace.input_tokens, trace.output_tokens, strict=True)), []
        for together in [[row] for row in rows] if one_at_a_time else [rows]:
            sent = self.records(*zip(*together, strict=True))
            self.now_s += max(record.end_s for record in sent)
            for record in sent:
                record.move_origin(-records[-1].end_s if one_at_a_time and records else 0)
            records += sent
        return MeasuredLoad(records)

    def send_scheduled(self, probe):
        workload = dataclasses.replace(self.source.workload, seed=int(self.next_generator().integers(2**32)))
        schedule = Schedule(workload, Load(rate=probe.rate), duration_s=probe.duration_s)
        rows = [(each.offset_s, *workload.lengths(each.number)) for each in schedule]
        records = self.records(*zip(*rows, strict=True))
        self.now_s += max(record.end_s for record in records)
        return schedule, RecordColumns(records)

    def records(self, start_s, inputs, outputs):
        server, generator = self.case.server, self.next_generator()
        requests = np.array(start_s, float), np.array(inputs), np.array(outputs), generator
        if self.has_steps:
            streams = server.serve(*requests, with_steps=True)
        else:
            streams = list(map(np.linspace, *server.serve(*requests), outputs))
        records = []
        for number, exact_s in enumerate(streams):
            times_s = np.sort(exact_s + generator.exponential(0.0003, len(exact_s))).tolist()
            record = Record(conversation=number, start_s=float(start_s[number]), end_s=times_s[-1])
            record.first_s, record.first_answer_s, record.last_s = times_s[0], times_s[0], times_s[-1]
            record.gaps_s = np.diff(times_s).astype(np.float32).tobytes()
            record.input_tokens, record.output_tokens = inputs[number], outputs[number]
            records.append(record)
        return records
