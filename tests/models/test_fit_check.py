"""The cluster skips a GPU only if the model is certain not to fit."""

import json

import pytest

from tests.models.test_memory import config_of

LAB = "provider: existing\ncontext: a\nstorage: {storage_class: s}\ngpus:\n"
POOL = "  %s: {node_selector: {gpu: x}, per_node: 4, max_count: 4}\n"


def bench(labctl, config, gpu, options="", stored_bytes=None, status=0):
    (labctl.folder / "lab.yaml").write_text(LAB + POOL % "rtx5090" + POOL % "a100-80-sxm")
    (folder := labctl.folder / "m").mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": stored_bytes}}))
    return labctl(f"bench --dry-run --model ./m --gpu {gpu} --rate 1 {options}", status=status)


@pytest.mark.parametrize(
    ("config", "options", "stored_bytes"),
    [
        pytest.param(config_of("mixed-precision"), "", None, id="mixed precision"),
        pytest.param(config_of("Qwen/Qwen3-32B") | {"mamba_d_state": 16}, "", None, id="a field that is not modelled"),
        pytest.param(config_of("Qwen/Qwen3-32B"), "--set cpu_offload_gb=40", None, id="such a setting"),
        pytest.param(config_of("Qwen/Qwen3-32B"), "", 20 * 10**9, id="smaller files than the config says"),
        pytest.param(config_of("Qwen/Qwen3-30B-A3B"), "--set data_parallel_size=4", None, id="shared experts"),
    ],
)
def test_a_gpu_on_which_the_model_may_run_is_tried(labctl, config, options, stored_bytes):
    assert "does not fit" not in bench(labctl, config, "rtx5090", options, stored_bytes).stderr


def test_one_that_is_too_small_is_not(labctl):
    assert "does not fit" in bench(labctl, config_of("unquantised-layers"), "rtx5090", status=2).stderr


def test_the_short_name_of_an_a100_finds_the_sxm_card(labctl):
    assert "a100-80-sxm" in bench(labctl, config_of("Qwen/Qwen3-8B"), "a100-80").stdout
