import numpy as np
import pytest
from msgspec.structs import replace

from labctl.core.engine_model import EngineModel, StepTime
from labctl.core.results import Load
from labctl.metrics.columns import RecordColumns
from labctl.metrics.point_summary import summarise
from labctl.simulate.capacity import Traffic, predict_capacity
from labctl.simulate.requests import Request, RequestSource
from labctl.simulate.simulation import simulate, simulate_schedule
from labctl.workload.conversations import Prompt, Trace, Workload
from labctl.workload.schedule import Schedule
from tests.standins.simulated import Batching, Case, Slots

# A step takes 10 ms, and 0.1 ms more for each of its tokens.
MODEL = EngineModel(
    step=StepTime(tokens_s=[(0, 0.01), (1000, 0.11)]), max_num_batched_tokens=1000, schedules_ahead=False
)


def at_once(*requests):
    return [(0.0, [each]) for each in requests]


def test_a_long_prompt_is_computed_in_chunks():
    (job,) = simulate(MODEL, at_once(Request(2500, 11))).jobs
    assert job.first_s == pytest.approx(3 * 0.01 + 0.25)
    assert job.last_s - job.first_s == pytest.approx(10 * 0.0101)


def test_a_growing_context_slows_each_step():
    model = replace(MODEL, step=replace(MODEL.step, context_token_s=1e-5))
    (job,) = simulate(model, at_once(Request(100, 101))).jobs
    assert job.last_s - job.first_s == pytest.approx(100 * 0.0101 + 1e-5 * sum(range(101, 201)))


def test_an_engine_that_plans_ahead_starts_a_request_one_step_later():
    arrivals = [(0.0, [Request(100, 50)]), (0.1, [Request(100, 2)])]
    now, ahead = (simulate(replace(MODEL, schedules_ahead=each), arrivals).jobs[1] for each in (False, True))
    assert ahead.first_s - now.first_s == pytest.approx(0.0101)


def test_a_full_cache_preempts_the_latest_request_and_delays_the_next():
    result = simulate(replace(MODEL, cache_tokens=1000), at_once(*[Request(400, 300)] * 3))
    first, second, third = result.jobs
    assert result.preemptions >= 1 and result.most_context_tokens <= 1000
    assert first.first_s == second.first_s and second.last_s > first.last_s + 1.5
    assert third.first_s > first.last_s


def test_it_agrees_with_a_simulation_that_was_written_separately():
    case = Case(Batching(0.01, 1e-4, 1e-4, 12, 1000), {}, spread=0.6)
    requests = case.requests(12, 2000, np.random.default_rng(0))
    arrivals = [(start_s, [Request(int(i), int(o))]) for start_s, i, o in zip(*requests, strict=True)]
    ours = simulate(replace(MODEL, max_num_seqs=12), arrivals).timings
    assert ours.e2e_s == pytest.approx(case.timings(requests, 0).e2e_s)


def cached_tokens(workload, model=MODEL, replicas=1, requests=4):
    load = Load(trace="t", speed=1) if workload.trace else Load(concurrency=1)
    schedule = Schedule(workload, load, requests=requests)
    return [job.cached_tokens for job in simulate_schedule(model, schedule, RequestSource(workload), replicas).jobs]


def test_a_shared_prefix_and_a_history_come_from_the_cache():
    workload = Workload(0, 320, 64, prefix_tokens=160, turns=2, follow_up_tokens=20)
    assert cached_tokens(workload) == [0, 384, 160, 384]
    assert cached_tokens(workload, replace(MODEL, prefix_caching=False)) == [0] * 4


def test_a_router_sends_the_next_turn_to_a_replica_that_lacks_its_history():
    assert cached_tokens(Workload(0, 320, 64, prefix_tokens=160, turns=2), replicas=2) == [0, 0, 160, 160]


def test_the_least_recently_used_blocks_of_a_trace_are_evicted():
    workload = Workload(0, 1, 1, trace=Trace([0, 5, 10, 15], [1030] * 4, [2] * 4, [[1, 2], [3, 4], [5, 6], [1, 2]]))
    assert cached_tokens(workload)[-1] == 1024
    assert cached_tokens(workload, replace(MODEL, cache_tokens=2700))[-1] == 512


def test_prompts_from_a_file_share_their_system_message():
    system = {"role": "system", "content": "Be brief. " * 400}
    prompts = [Prompt([system, {"role": "user", "content": f"{each} " * 300}]) for each in "ab"]
    first, second, third = cached_tokens(Workload(0, 1, 4, prompts=prompts), requests=3)
    assert (first, third) == (0, 0) and 900 < second <= 1020


def test_the_lengths_are_those_that_the_load_generator_sends():
    workload = Workload(7, 200, 50, input_stddev=40, output_stddev=10)
    sent = [workload.conversation(0, index) for index in range(20)]
    simulated = [RequestSource(workload).conversation(index)[0][:2] for index in range(20)]
    assert simulated == [(each.input_tokens, each.output_tokens) for each in sent]


def test_its_records_serve_the_ordinary_metrics():
    workload = Workload(0, 100, 21)
    schedule = Schedule(workload, Load(concurrency=2), requests=40)
    result = simulate_schedule(MODEL, schedule, RequestSource(workload), replicas=2)
    point = summarise(RecordColumns(result.records()), schedule.load)
    assert (point.ok, point.ttft_ms.p50, point.tpot_ms.p50) == pytest.approx((40, 20, 10.1))
    assert point.requests_per_s == pytest.approx(2 / 0.222, rel=0.02)


@pytest.mark.parametrize(
    ("case", "model"),
    [
        (Case(Batching(0.01, 1e-4, 1e-4, 1000, 1000), {"ttft": 0.3, "tpot": 0.04}), MODEL),
        (Case(Batching(0.01, 1e-4, 1e-4, 8, 1000), {"ttft": 4}), replace(MODEL, max_num_seqs=8)),
        (
            Case(Slots(8, 0.2, 0.0101), {"ttft": 0.6}),
            replace(MODEL, batches=False, max_num_seqs=8, request_s=0.2),
        ),
    ],
    ids=["latency", "few slots", "plain queue"],
)
def test_the_predicted_capacity_is_that_of_a_long_simulation(case, model):
    predicted = predict_capacity(model, Traffic(RequestSource(Workload(0, 512, 32))), case.slo, 95, step_error=0.02)
    truth = case.true_capacity(40_000)
    assert predicted.per_s == pytest.approx(truth, rel=0.04)
    assert predicted.interval[0] < truth < predicted.interval[1]


def test_the_capacity_is_zero_if_a_lone_request_misses():
    predicted = predict_capacity(MODEL, Traffic(RequestSource(Workload(0, 512, 32))), {"ttft": 1, "tpot": 0.005}, 95)
    assert (predicted.per_s, predicted.binding) == (0, "tpot")
