"""The client's figures against the engine's histograms, on made-up requests whose true times are known."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from pytest import approx

from labctl.core.records import Record
from labctl.core.results import Load
from labctl.measure.point_telemetry import add_telemetry
from labctl.metrics import point_summary
from labctl.metrics.columns import RecordColumns
from labctl.metrics.telemetry import TelemetrySample
from labctl.serving.endpoint import Endpoint
from labctl.serving.server import Server

STREAMS, RATE = Load(concurrency=256), Load(rate=50)


@dataclass(frozen=True)
class Request:
    input_tokens: int = 128
    tokens: int = 101
    queue_s: float = 0.001
    prefill_s: float = 0.03
    tpot_s: float = 0.0134
    # What is added outside the engine's core: to every token, and to the last one alone.
    delay_s: float = 0.005
    backlog_s: float = 0
    hidden_tokens: int = 0
    tokens_per_chunk: int = 1
    send_lag_s: float = 0

    def record(self, start_s):
        shown = self.tokens - self.hidden_tokens
        first_s = start_s + self.send_lag_s + self.delay_s + self.queue_s + self.prefill_s
        last_s = first_s + (self.tokens - 1) * self.tpot_s + self.backlog_s
        first_s += self.hidden_tokens * self.tpot_s
        chunks = (shown - 1) // self.tokens_per_chunk
        return Record(
            start_s=start_s,
            first_s=first_s,
            last_s=last_s,
            end_s=last_s,
            gaps_s=np.full(chunks, (last_s - first_s) / max(chunks, 1), dtype=np.float32).tobytes(),
            input_tokens=self.input_tokens,
            output_tokens=shown,
            send_lag_s=self.send_lag_s,
        )

    def observations(self):
        ttft_s, decode_s = self.queue_s + self.prefill_s, (self.tokens - 1) * self.tpot_s
        core = {"queue": self.queue_s, "prefill": self.prefill_s, "decode": decode_s}
        return core | {"ttft": ttft_s, "e2e": ttft_s + decode_s, "tpot": self.tpot_s if decode_s else 0}


def judged(requests, load=STREAMS, others=(), histograms=None, workers=1, **server):
    columns = RecordColumns(request.record(n / 50) for n, request in enumerate(requests))
    point = point_summary.summarise(columns, load)
    point.workers = workers
    seen = [request.observations() for request in (*requests, *others)]
    samples = []
    for name in histograms or seen[0]:
        for part, growth in {"sum_s": sum(each[name] for each in seen), "count": len(seen)}.items():
            samples += [
                TelemetrySample(0, f"engine_{name}_{part}", 1000),
                TelemetrySample(99, f"engine_{name}_{part}", 1000 + growth),
            ]
    _, problems, warnings = add_telemetry(point, columns, Server(Endpoint("http://e", "m"), **server), samples)
    return point.telemetry, problems, warnings


HEALTHY, SLOWED = Request(), Request(backlog_s=0.48)
GROWING_BACKLOG = [Request(delay_s=0.005 + 0.01 * n) for n in range(100)]


def test_a_slow_front_end_makes_the_point_not_valid():
    telemetry, problems, warnings = judged([SLOWED] * 100)
    assert (telemetry["engine_ttft_ms"], telemetry["engine_tpot_ms"]) == approx((31, 13.4))
    assert (telemetry["engine_requests"], "engine_tpot_sum_s" in telemetry, warnings) == (100, False, [])
    assert problems == [
        "the bottleneck is the engine's front end, not the GPU: mean TPOT was 18.2 ms at the client but 13.4 ms inside "
        "the engine; add cores with --resources cpu=N, or add front ends with --set api_server_count=N"
    ]


@pytest.mark.parametrize("load", [STREAMS, RATE])
@pytest.mark.parametrize("histograms", [None, ("ttft", "e2e", "tpot")], ids=["vllm", "sglang"])
def test_requests_that_wait_in_front_of_the_engine_are_found_though_tpot_is_right(load, histograms):
    _, (problem,), _ = judged(GROWING_BACKLOG, load, histograms=histograms)
    assert "mean TTFT was 531.0 ms at the client but 31.0 ms inside" in problem


def test_the_router_and_another_load_tool_are_named_when_they_are_in_the_path():
    _, (problem,), _ = judged([SLOWED] * 100, workers=None, settings={"replicas": 2})
    assert "front end or the load tool or the router" in problem


def test_with_a_url_it_is_a_warning_because_users_of_that_endpoint_get_the_same():
    _, problems, (warning,) = judged([SLOWED] * 100, external=True)
    assert (problems, "18.2 ms at the client but 13.4 ms" in warning) == ([], True)


@pytest.mark.parametrize(
    ("requests", "load", "more"),
    [
        pytest.param([HEALTHY] * 100, RATE, {}, id="healthy"),
        pytest.param([SLOWED] * 8, RATE, {}, id="short point"),
        pytest.param([Request(tokens=2, backlog_s=0.01)] * 100, RATE, {}, id="jitter in short answers"),
        pytest.param([Request(tokens_per_chunk=4)] * 100, RATE, {}, id="speculative decoding"),
        pytest.param([Request(hidden_tokens=n) for n in range(90)], RATE, {}, id="hidden reasoning"),
        pytest.param([Request(queue_s=n / 10) for n in range(100)], RATE, {}, id="overloaded GPU"),
        pytest.param([Request(send_lag_s=n / 100) for n in range(100)], RATE, {}, id="lagging client"),
        pytest.param([Request(delay_s=0.3)] * 100, RATE, {}, id="network latency"),
        pytest.param(
            [Request(delay_s=0.15)] * 10 + [Request(delay_s=0.45)] * 90, RATE, {"external": True}, id="handshakes"
        ),
        pytest.param(
            [HEALTHY] * 100, RATE, {"others": [Request(tpot_s=0.001)] * 100, "external": True}, id="other clients"
        ),
        pytest.param([replace(each, tokens=1001) for each in GROWING_BACKLOG], STREAMS, {}, id="a burst of streams"),
        pytest.param(
            [Request(input_tokens=10_000, prefill_s=1)] * 3 + [HEALTHY] * 67 + [Request(delay_s=0.5)] * 30,
            RATE,
            {},
            id="arrivals during long prefill steps",
        ),
    ],
)
def test_no_false_alarm(requests, load, more):
    assert judged(requests, load, **more)[1:] == ([], [])


def test_answers_of_one_token_do_not_lower_the_engines_tpot():
    telemetry, problems, _ = judged([Request(delay_s=0.1), Request(delay_s=0.1, tokens=1)] * 50)
    assert (telemetry["engine_tpot_ms"], problems) == (approx(13.4), [])


def test_means_over_other_requests_are_not_stored_as_the_points():
    telemetry, problems, (warning,) = judged([HEALTHY] * 100, others=[HEALTHY] * 50)
    assert (telemetry, problems) == ({"engine_requests": 150}, [])
    assert "counted 150 finished requests, but labctl counted 100" in warning


def test_requests_from_before_the_point_are_left_out_of_the_comparison():
    starts_s = [n / 10 for n in range(-30, 100)]
    columns = RecordColumns(SLOWED.record(start_s) for start_s in starts_s if start_s >= 0)
    # The earlier ones were much faster, so counting them would lower the engine's mean.
    requests = [(SLOWED if start_s >= 0 else Request(tpot_s=0.001), SLOWED.record(start_s)) for start_s in starts_s]
    samples = []
    for time_s in range(14):
        seen = [request.observations() for request, record in requests if record.end_s <= time_s]
        for name in seen[0]:
            samples.append(TelemetrySample(time_s, f"engine_{name}_sum_s", sum(each[name] for each in seen)))
            samples.append(TelemetrySample(time_s, f"engine_{name}_count", len(seen)))
    point = point_summary.summarise(columns, RATE)
    _, (problem,), _ = add_telemetry(point, columns, Server(Endpoint("http://e", "m")), samples)
    assert (point.telemetry["engine_tpot_ms"], "TPOT was 18.2 ms" in problem) == (approx(13.4), True)
