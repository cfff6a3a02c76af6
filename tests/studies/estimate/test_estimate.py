import json

import pytest
from pytest import approx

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
