import json

import pytest
from pytest import approx

from labctl.core.results import Capacity, Run
from labctl.studies.size.recommendation import sizing
from tests.analysis.stores import add_run
from tests.command import as_recommended
from tests.specs import parse_spec

LENGTHS = "--input-tokens 32 --output-tokens 11"
# A search this short may or may not reach a capacity.
BRIEF = "--slo ttft=2s --time-limit 3s --json"


def searched(gpu, per_s, price=None, gpus=1, rate=(40,)):
    spec = parse_spec({"study": "size", "model": "m", "gpu": gpu, "slo": "ttft=1s", "rate": list(rate)}).public()
    run = Run(id=gpu, study="size", model="m", gpu=gpu, engine="vllm", tool="builtin", seed=0, spec=spec)
    run.capacity = Capacity(per_s=per_s, interval=(0.9 * per_s, 1.1 * per_s), binding="ttft", ended="", seconds=1)
    run.price_per_hour, run.hardware = price, {"gpus": [{}] * gpus}
    return run


def test_the_cheapest_whole_number_of_replicas_wins():
    found = sizing([searched("h100", 39, 2), searched("l4", 7, 0.5), searched("t4", 0, 0.1)])
    assert (found.recommended, found.ranked_by) == ("l4", "cost")
    assert [(each.replicas, each.cost_per_month) for each in found.options] == [(6, 2190), (2, 2920), (None, None)]
    assert (found.best.headroom, found.best.replicas_interval) == (approx(2 / 42), (6, 7))


def test_without_every_price_the_fewest_gpus_win():
    found = sizing([searched("l4", 14, 0.5), searched("a30", 30, gpus=2), searched("h100", 25)])
    assert (found.ranked_by, [each.gpus for each in found.options]) == ("gpus", [2, 3, 4])


def test_a_confirmation_that_misses_adds_a_replica(tmp_path):
    def confirming(replicas, slots):
        fields = {"study": "confirm", "replicas": replicas, "slo": "ttft=300ms"}
        return add_run(tmp_path, rates=[40], slots=slots, change=lambda run: setattr(run, "confirms", "l4"), **fields)

    runs = [searched("l4", 21, 1), searched("h100", 50, 3.5), confirming(2, 6)]
    assert (sizing(runs).best.replicas, sizing(runs).best.confirmed) == (3, False)
    assert sizing([*runs, confirming(3, 20)]).best.confirmed
    assert sizing([*runs, confirming(3, 6)]).recommended == "h100"


@pytest.mark.wall_clock
def test_a_server_is_sized_in_real_time_and_reported(labctl, serve):
    # 60 a second at saturation, and 56 within the SLO. With many slow slots, a busy machine costs it little of that.
    server = serve(slots=18, ttft_s=0.2, gap_s=0.01, keep_bodies=False)
    options = f"--model m --url {server.url} {LENGTHS} --slo ttft=550ms --rate 140 --price url=2 --time-limit 15s"
    found = json.loads(labctl(f"size --json {options}").stdout)
    (option,) = found["options"]
    assert (option["capacity_per_s"], option["binding"]) == (approx(56, rel=0.12), "ttft")
    assert (found["recommended"], option["replicas"], option["cost_per_month"]) == ("url", 3, 3 * 2 * 730)
    labctl.draws_plots = True
    assert "3 × url, at 2190 a month" in labctl("report --price url=1 --output report.html").stdout
    assert (labctl.folder / "report.html").read_text().count("<img") == 1
    assert json.loads(labctl("report --json").stdout)["comparisons"] == []


def test_an_slo_out_of_reach_fails_after_a_few_requests(labctl, serve):
    server = serve()
    result = labctl(f"size --model m --url {server.url} {LENGTHS} --slo ttft=10ms", status=1)
    assert "a single request misses the SLO" in result.stdout
    assert len(server.requests()) < 15


def test_prompts_that_come_again_get_another_cache_salt(labctl, serve):
    server = serve(slots=2)
    (labctl.folder / "p.txt").write_text("one prompt\nanother prompt\n")
    labctl(f"size --model m --url {server.url} --prompts p.txt --output-tokens 4 {BRIEF}", status=as_recommended)
    sent = [(each["body"]["cache_salt"], *each["words"]) for each in server.requests() if "prompt" in each["words"]]
    assert len(sent) == len(set(sent)) > 10


def test_a_trace_gives_its_lengths(labctl, serve):
    server = serve(slots=2)
    (labctl.folder / "t.csv").write_text("timestamp,input_length,output_length\n0,20,3\n900000,30,5\n")
    labctl(f"size --model m --url {server.url} --trace t.csv --warmup 0 {BRIEF}", status=as_recommended)
    lengths = [(len(each["words"]) + 7, each["max_tokens"]) for each in server.requests()]
    assert (set(lengths), len(lengths) > 10) == ({(20, 3), (30, 5)}, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("size --model m --gpu l4", "needs --slo"),
        ("size --model m --gpu l4 --slo ttft=1s --rate 1,2", "size takes one --rate"),
        ("size --model m --gpu l4 --slo ttft=1s --tool aiperf", "--tool builtin"),
        ("tune --model m --gpu local --slo ttft=1s --budget 1", "--price local="),
        (
            """tune --model m --gpu l4 --slo ttft=1s --space '{"max_num_seqs": {"low": 8}}'""",
            "max_num_seqs: give a list",
        ),
        ("""tune --model m --gpu l4 --slo ttft=1s --space '{"max_num_seq": [8]}'""", "did you mean max_num_seqs"),
    ],
)
def test_wrong_input_is_refused(labctl, line, message):
    assert message in labctl.refusal(line)
