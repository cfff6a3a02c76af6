"""SGLang's settings, its manifests and its crashes."""

from types import SimpleNamespace

import pytest

from labctl.core.errors import InputError
from labctl.engines import ENGINES
from labctl.engines.sglang import sglang_settings
from labctl.lab.config import Images
from labctl.models.lora import ModelFolders
from labctl.spec.search_space import doubling
from labctl.system import crash_logs, templates
from tests.cluster.test_workflow import LAB, resolved

SGLANG = ENGINES["sglang"]
FOLDERS = ModelFolders("org/m", "/work/m", None, "/work/m", "c0ffee", "")
TRANSLATIONS = [
    ({}, {"--max-running-requests=256", "--chunked-prefill-size=2048", "--context-length=768", "--enable-metrics"}),
    ({"tensor_parallel_size": 2, "data_parallel_size": 2}, {"--tp-size=2", "--dp-size=2"}),
    ({"enable_prefix_caching": False}, {"--disable-radix-cache"}),
    ({"enable_chunked_prefill": False}, {"--chunked-prefill-size=-1", "--max-prefill-tokens=2048"}),
    ({"enforce_eager": True}, {"--disable-decode-cuda-graph", "--disable-prefill-cuda-graph"}),
    ({"kv_cache_dtype": "fp8", "quantization": "fp8"}, {"--kv-cache-dtype=fp8_e4m3", "--quantization=fp8"}),
    ({"hf_overrides.a": 1, "seed": 3}, {'--json-model-override-args={"a": 1}', "--random-seed=3"}),
    ({"schedule_policy": "lpm", "mem_fraction_static": 0.7}, {"--schedule-policy=lpm", "--mem-fraction-static=0.7"}),
]


def arguments_for(given, gpu_mib=None):
    spec = resolved(engine="sglang")
    return sglang_settings.arguments(spec, FOLDERS, SGLANG.sized_settings(spec, given, 640, {}), gpu_mib)


def test_the_image_is_the_release_whose_flags_are_known():
    assert Images().sglang.endswith(f":v{sglang_settings.table().version}")


@pytest.mark.parametrize(("given", "expected"), TRANSLATIONS)
def test_settings_are_translated(given, expected):
    assert expected <= set(arguments_for(given))
    assert SGLANG.why_refused(resolved(engine="sglang"), given, 640, LAB, {}) is None


def test_both_engines_get_the_same_defaults():
    spec = resolved(engine="sglang")
    assert SGLANG.sized_settings(spec, {}, 640, {}) == ENGINES["vllm"].sized_settings(spec, {}, 640, {})


def test_the_context_has_the_room_that_sglang_keeps_after_a_prompt():
    assert SGLANG.sized_settings(resolved(engine="sglang"), {}, 254, {})["max_model_len"] == 512


@pytest.mark.parametrize(
    ("given", "gpu_gib", "fraction"),
    [({}, 80, 0.875), ({}, 24, 0.817), ({"gpu_memory_utilization": 0.8, "max_num_batched_tokens": 10240}, 24, 0.675)],
)
def test_the_memory_fraction_leaves_out_the_working_memory(given, gpu_gib, fraction):
    assert f"--mem-fraction-static={fraction}" in arguments_for(given, gpu_gib * 1024)


def test_its_own_names_for_common_settings_are_understood():
    settings = SGLANG.parse_settings({"tp-size": 2, "dp_size": 2, "disable_radix_cache": True})
    assert settings == {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_prefix_caching": False}
    assert SGLANG.gpus_needed(settings) == 4
    assert SGLANG.most_gpus_per_replica(SimpleNamespace(space={"tp_size": doubling(1, 4)}, set={}, resources={})) == 4
    fixed = SGLANG.fixed_by({"max_running_requests": 8, "mem_fraction_static": 0.7})
    assert fixed == ["max_num_seqs", "gpu_memory_utilization"]


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"async_scheduling": True}, "is a setting of vLLM"),
        ({"speculative_config.method": "ngram"}, "set SGLang's speculative_algorithm"),
        ({"schedule_polcy": "lpm"}, "did you mean schedule_policy"),
        ({"schedule_policy": "best"}, "cannot be best in SGLang 1.0.1"),
        ({"disable_cuda_graph": True}, "has no setting disable_cuda_graph"),
        ({"tp_siz": 2}, "did you mean tp_size"),
        ({"mem_fraction_static": 0.7, "gpu_memory_utilization": 0.8}, "not both"),
        ({"model": "other"}, "labctl sets it itself"),
        ({"admin_api_key": "a"}, "labctl sets it itself"),
        ({"context_length": 8192}, "above the model's context of 4096"),
    ],
)
def test_what_sglang_would_refuse_is_refused_first(given, reason):
    assert reason in SGLANG.why_refused(resolved(engine="sglang"), given, 640, LAB, {"max_position_embeddings": 4096})


def test_an_adapter_is_refused():
    with pytest.raises(InputError, match="pass --engine vllm"):
        SGLANG.check_model(resolved(engine="sglang"), ModelFolders("b", "/b", "/a", "/b", None, ""), LAB)


@pytest.mark.parametrize(("replicas", "entry"), [(1, 0), (3, 1)])
def test_the_users_manifests_need_nothing_of_the_lab(tmp_path, replicas, entry):
    spec, folders = resolved(engine="sglang"), ModelFolders("org/m", str(tmp_path), None, str(tmp_path), "c0ffee", "")
    settings = SGLANG.sized_settings(spec, {}, 640, {}) | {"replicas": 1}
    text = SGLANG.deployment_files(LAB, spec, folders, settings, replicas)["deployment.yaml"]
    objects = templates.documents(text)
    pods = [each["spec"]["template"] for each in objects if each["kind"] == "Deployment"]
    (service,) = [each for each in objects if each["kind"] == "Service"]
    assert [pod for pod in pods if service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()] == [
        pods[entry]
    ]
    assert objects[0]["spec"]["replicas"] == replicas
    assert {"--model-path=org/m", "--revision=c0ffee"} <= set(pods[0]["spec"]["containers"][0]["command"])
    assert not any(word in text for word in ("labctl-work", "labctl-router", "HF_HUB_OFFLINE", "--replicas"))


@pytest.mark.parametrize(
    ("error", "first_line"),
    [
        ("KeyError: 'lm_head.weight'", "died: KeyError: 'lm_head.weight'"),
        (
            "ValueError: Loaded weights leave no GPU memory",
            "died, out of GPU memory (Loaded weights leave no GPU memory)",
        ),
    ],
)
def test_a_crash_is_blamed_on_the_child_that_failed_first(error, first_line):
    log = (
        "[2027-01-05 10:00:00 TP0] Scheduler hit an exception: Traceback (most recent call last):\n"
        f'  File "scheduler.py", line 1\n{error}\n\n'
        "[2027-01-05 10:00:00] Received sigquit from a child process. It usually means the child failed.\n"
        'Traceback (most recent call last):\n  File "engine.py", line 1\nEOFError\n'
    )
    assert crash_logs.explained("died", log, SGLANG.crash_patterns).splitlines()[0] == first_line
