import json
import math
import re

import pytest
from pytest import approx

from labctl.core.errors import InputError
from labctl.core.gpus import CARDS
from labctl.studies.estimate import Estimate
from labctl.studies.estimate.estimator import estimate
from tests.small_models import CONFIGS, MODEL


@pytest.fixture
def qwen(labctl):
    (labctl.folder / "qwen").mkdir()
    (labctl.folder / "qwen" / "config.json").write_text(json.dumps(CONFIGS["Qwen/Qwen3-8B"]))
    return "--model qwen"


def test_the_command_says_that_it_estimates(labctl, qwen):
    small, large = json.loads(labctl(f"estimate {qwen} --gpu T4,a100_80 --json").stdout)["options"]
    assert (small["fits"], small["max_concurrency"], small["tpot_ms"]) == (False, 0, None)
    assert (large["gpu"], large["fits"], large["max_concurrency"]) == ("a100-80", True, approx(620, abs=10))
    assert 8 < large["tpot_ms"] < 13
    assert "An estimate, not a measurement" in labctl(f"estimate {qwen}").stdout
    assert not (labctl.folder / "results").exists()


def test_a_real_config_from_the_hub(labctl):
    (found,) = json.loads(labctl(f"estimate --model {MODEL} --gpu local --json").stdout)["models"]
    assert found["parameters"] == approx(134.5e6, rel=0.001)


def test_the_catalog_can_be_extended(labctl, qwen):
    assert "did you mean rtx4090?" in labctl.refusal(f"estimate {qwen} --gpu rtx4009")
    (labctl.folder / "lab.yaml").write_text("catalog:\n  My Card: {memory_mib: 32000}\n  T4: {memory_mib: 32000}\n")
    mine, t4 = json.loads(labctl(f"estimate {qwen} --gpu mycard,t4 --json").stdout)["options"]
    assert (mine["fits"], mine["tpot_ms"], t4["fits"], t4["tpot_ms"] > 0) == (True, None, True, True)


@pytest.mark.parametrize("text", ["[]", "{", '{"hidden_size": "wide"}', '{"text_config": 3}'])
def test_a_config_that_cannot_be_read_is_named(labctl, text):
    (labctl.folder / "config.json").write_text(text)
    assert "config.json" in labctl.refusal("estimate --model ./config.json")


def test_a_benchmark_that_fits_nowhere_is_refused_before_any_cluster_is_reached(labctl, qwen):
    assert "qwen on t4: it does not fit" in labctl.refusal(f"bench {qwen} --gpu t4 --rate 1")
    (labctl.folder / "qwen" / "config.json").write_text("{}")
    assert "Continuing without knowing whether qwen fits" in labctl(f"bench {qwen} --gpu t4 --rate 1", status=2).stderr


def options_of(labctl, line):
    return json.loads(labctl(f"estimate {line} --json").stdout)["options"]


def test_an_slo_gives_capacity_replicas_and_cost_at_the_labs_prices(labctl, qwen):
    (labctl.folder / "lab.yaml").write_text("provider: gke\ngpus:\n  L4: {price: 0.7}\n  a100-80: {price: 9}\n")
    l4, a100 = options_of(labctl, f"{qwen} --gpu l4,a100-80 --rate 40 --slo ttft=1s,tpot=50ms --price a100-80=2")
    assert (l4["capacity_per_s"], l4["replicas"], l4["ttft_ms"]) == (0, None, None) and "tpot" in l4["reason"]
    assert a100["basis"] == "catalog" and a100["capacity_interval"][0] < a100["capacity_per_s"] < 40
    assert a100["replicas"] == math.ceil(40 / a100["capacity_per_s"])
    assert a100["cost_per_month"] == a100["replicas"] * 2 * 730
    assert options_of(labctl, f"{qwen} --gpu l4 --replicas 2")[0]["cost_per_month"] == approx(2 * 0.7 * 730)


def test_a_trace_is_replayed_at_each_speed(labctl, qwen):
    rows = "".join(f'{{"timestamp": {500 * n}, "input_length": 2000, "output_length": 20}}\n' for n in range(300))
    (labctl.folder / "trace.jsonl").write_text(rows)
    calm, crowded = options_of(labctl, f"{qwen} --gpu a100-80 --trace trace.jsonl --speed 1,20")
    assert (calm["speed"], calm["overloaded"], calm["requests_per_s"]) == (1, False, approx(2, rel=0.02))
    assert (crowded["overloaded"], crowded["ttft_ms"]) == (True, None)


def test_prompts_are_counted_by_the_models_tokenizer(labctl, qwen):
    (labctl.folder / "prompts.txt").write_text("one " * 200 + "\n")
    (counted,) = json.loads(labctl(f"estimate --model {MODEL} --gpu l4 --prompts prompts.txt --json").stdout)["models"]
    assert 200 < counted["input_tokens"] < 240 and not counted["notes"]
    assert "guessed" in labctl(f"estimate {qwen} --gpu l4 --prompts prompts.txt").stdout


def test_the_whole_catalog_fits_100_columns(labctl, qwen):
    text = labctl(f"estimate {qwen} --rate 10").stdout
    assert max(map(len, text.splitlines())) <= 100 and re.search(r"^l4 .* overloaded", text, re.MULTILINE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "--model is required, unless --from"),
        ({"rate": 1, "concurrency": 2}, "does not apply with"),
        ({"arrivals": "constant"}, "--arrivals needs --rate"),
        ({"input_tokens": 20_000, "turns": 3}, "the last turn needs"),
        ({"set": "max_model_len=600"}, "the context holds 600"),
        ({"prefix_tokens": 600}, "must be at least 601"),
        ({"tokenizer": "other"}, "--tokenizer needs --prompts"),
    ],
)
def test_options_that_do_not_fit_together(tmp_path, options, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["Qwen/Qwen3-8B"]))
    given = {name: value for name, value in ({"model": str(tmp_path)} | options).items() if value}
    with pytest.raises(InputError, match=message):
        estimate(Estimate.parse(given), str(tmp_path), CARDS)
