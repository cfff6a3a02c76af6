import json

import numpy as np
import pytest
from msgspec.structs import replace
from pytest import approx

from labctl.simulate.capacity import Traffic, predict_capacity
from labctl.simulate.requests import RequestSource
from labctl.simulate.uncertainty import extrapolations, step_error
from labctl.studies.calibrate.designed_load import calibrate
from labctl.workload.conversations import Workload
from tests.standins.simulated import Case
from tests.standins.virtual_engine import Gpu, VirtualServer

GPU = Gpu(max_num_seqs=96, max_num_batched_tokens=4096)
SLO = {"ttft": 2, "tpot": 0.05}


@pytest.fixture(scope="module")
def calibration():
    return calibrate(VirtualServer(Case(GPU, {}, 900, 150), 0), 120)[0]


def test_it_learns_the_limits_within_its_time(calibration):
    model = calibration.model
    assert (model.max_num_seqs, model.max_num_batched_tokens) == (96, 4096)
    assert model.cache_tokens == approx(GPU.cache_tokens, rel=0.03)
    assert calibration.seconds <= 120 and not calibration.problem
    assert abs(calibration.check.tpot_error) < 0.03


@pytest.mark.parametrize("lengths", [(300, 50), pytest.param((2700, 450), marks=pytest.mark.slow)])
def test_it_predicts_a_workload_three_times_shorter_or_longer(calibration, lengths):
    predicted = predict_capacity(calibration.model, Traffic(RequestSource(Workload(0, *lengths))), SLO, 95)
    truth = Case(GPU, SLO, *lengths).true_capacity(15_000, predicted.per_s / 1.2, predicted.per_s * 1.2)
    assert predicted.per_s == approx(truth, rel=0.08)
    assert not extrapolations(calibration, predicted.simulation)


def test_a_load_beyond_what_was_measured_is_named_and_less_certain(calibration):
    near, far = (Traffic(RequestSource(Workload(0, each, 50))).alone(calibration.model) for each in (900, 20_000))
    assert "the longest measured one had 2,700" in extrapolations(calibration, far)[0]
    assert step_error(calibration, far) > 3 * step_error(calibration, near)


def test_a_slow_engine_is_not_loaded_beyond_the_limit():
    slow = Gpu(weights_s=0.08, token_s=0.004, max_num_seqs=8)
    result = calibrate(VirtualServer(Case(slow, {}, 200, 50), 0), 60)[0]
    assert result.seconds <= 60 and not result.problem


def test_an_engine_whose_step_has_no_fixed_cost_is_calibrated():
    class Cpu(Gpu):
        def step_s(self, prefill, decoding, context):
            return 0.01 * decoding + 0.001 * prefill

    assert not calibrate(VirtualServer(Case(Cpu(max_num_seqs=8), {}, 150, 48), 0), 60)[0].problem


def test_requests_that_a_slow_front_end_lets_in_one_by_one_show_no_limit():
    class SlowFrontEnd(VirtualServer):
        def records(self, start_s, inputs, outputs):
            let_in_s = np.maximum(start_s, np.arange(len(start_s)) * (0.06 if len(start_s) == 128 else 0))
            records = super().records(let_in_s, inputs, outputs)
            return [replace(record, start_s=sent_s) for record, sent_s in zip(records, start_s, strict=True)]

    assert calibrate(SlowFrontEnd(Case(Gpu(), {}, 900, 150), 0), 60)[0].model.max_num_seqs is None


@pytest.mark.wall_clock
def test_the_command_stores_its_model_with_the_run(labctl, serve):
    server = serve(slots=6, ttft_s=0.1, gap_s=0.02, keep_bodies=False)
    labctl.draws_plots = True
    line = f"calibrate --model m --url {server.url} --input-tokens 64 --time-limit 12s --json"
    (run,) = json.loads(labctl(line).stdout)["runs"]
    model = run["calibration"]["model"]
    assert (model["batches"], model["max_num_seqs"]) == (False, 6)
    assert model["step"]["tokens_s"] == [[1, approx(0.02, rel=0.05)]]
    assert next(labctl.folder.rglob("calibration.png")).stat().st_size
    assert "plain queue with 6 slots" in labctl(f"runs {run['id']}").stdout


def test_a_server_that_refuses_requests_gets_no_model(labctl, serve):
    server = serve(fault="http_500", fault_every=3)
    result = labctl(f"calibrate --model m --url {server.url} --time-limit 12s", status=1)
    assert "does not describe this server: 1 of 4 requests failed" in " ".join(result.stdout.split())


@pytest.mark.parametrize(
    ("options", "message"), [("--time-limit 2s", "at least 10s"), ("--tool aiperf", "pass --tool builtin")]
)
def test_wrong_input_is_refused(labctl, options, message):
    assert message in labctl.refusal(f"calibrate --model m --gpu l4 {options}")
