"""What vLLM would refuse is refused before a GPU is held."""

import json

import pytest

from labctl.core.errors import InputError
from labctl.engines import ENGINES
from labctl.engines.release import pod_resources
from labctl.engines.vllm import vllm_flags, vllm_settings
from labctl.models.lora import ModelFolders
from labctl.system import bundle
from tests.labs import EXISTING, GKE, lab_of
from tests.specs import parse_spec
from tests.vllm_settings import ACCEPTED, CONFIG, REFUSED

GPUS = {"l4": {"node_selector": {"pool": "l4"}, "max_count": 4, "per_node": 4}}
LAB = lab_of(EXISTING, gpus=GPUS)
OLDER = lab_of(EXISTING, gpus=GPUS, images={"vllm": "docker.io/vllm/vllm-openai:v0.9.0"})
TUNE = {"study": "tune", "slo": {"ttft": "1s"}}


@pytest.fixture
def dry_run(tmp_path):
    """Returns the branches that would run."""
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    def run(lab=LAB, **fields):
        load = {} if "study" in fields else {"rate": 1, "tool": "builtin"}
        spec = parse_spec({"model": str(tmp_path), "gpu": "l4"} | load | fields)
        return spec.plan_workflow(lab, print, dry_run=True).branches

    return run


@pytest.mark.parametrize("settings", ACCEPTED, ids=str)
def test_what_vllm_takes_is_not_refused(dry_run, settings):
    assert len(dry_run(set=settings)) == 1


@pytest.mark.parametrize(("settings", "message"), REFUSED, ids=str)
def test_what_vllm_refuses_is_refused(dry_run, settings, message):
    with pytest.raises(InputError) as refusal:
        dry_run(set=settings)
    assert message in str(refusal.value)


def test_a_dry_run_reads_the_context_from_the_hub(labctl, hub):
    hub.repositories["org/m"] = {"config.json": json.dumps(CONFIG).encode()}
    refusal = labctl.refusal("bench --model org/m --gpu l4 --rate 1 --dry-run --set max_model_len=9000")
    assert "--set for org/m: max_model_len (9000) is above the model's context of 8192 tokens" in refusal


def test_a_lab_may_allow_a_longer_context(dry_run):
    allowed = {"servingEngineSpec": {"env": [{"name": "VLLM_ALLOW_LONG_MAX_MODEL_LEN", "value": "1"}]}}
    assert dry_run(lab_of(EXISTING, gpus=GPUS, values={"vllm": allowed}), set={"max_model_len": 9000})


def test_another_image_gets_flags_that_the_pinned_one_lacks(dry_run):
    settings = {"swap_space": 4, "quantization": "gguf", "max_model_len": 9000, "rope_scaling": {"factor": 2}}
    assert dry_run(OLDER, set=settings)
    assert "--swap-space=4" in vllm_settings.arguments(vllm_settings.parse(settings))
    with pytest.raises(InputError, match="must be at least max_num_seqs"):
        dry_run(OLDER, set={"max_num_batched_tokens": 8, "max_num_seqs": 9})


def test_a_switch_is_turned_off_only_by_a_flag_that_exists():
    off = dict.fromkeys(["headless", "aggregate_engine_logging", "enforce_eager", "disable_log_requests"], False)
    assert vllm_settings.arguments(off) == ["--no-enforce-eager", "--enable-log-requests"]


def test_a_dotted_setting_adds_to_the_whole_one():
    given = {"speculative_config": {"method": "ngram"}, "speculative_config.num_speculative_tokens": 3}
    assert vllm_settings.arguments(given) == ['--speculative-config={"method": "ngram", "num_speculative_tokens": 3}']


@pytest.mark.parametrize(
    "space",
    [
        {"tensor_parallel_size": [1, 2]},
        {"tensor_parallel_size": {"low": 2, "high": 4}},
        {"max_model_len": [4096, 9000]},
        {"max_num_seqs": [16, 512], "max_num_batched_tokens": [64]},
    ],
    ids=str,
)
def test_a_search_goes_ahead_if_some_of_its_settings_are_possible(dry_run, space):
    assert dry_run(**TUNE, space=space)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"tensor_parallel_size": [2, 4]}, "9 attention heads do not divide"),
        ({"max_num_seqs": [128, 512], "max_num_batched_tokens": [64]}, "leave nothing to try"),
        ({"dtype": ["half", "fp16"]}, "--space: dtype cannot be fp16"),
    ],
    ids=str,
)
def test_a_search_with_a_wrong_value_or_nothing_to_try_is_refused(dry_run, space, message):
    with pytest.raises(InputError, match=message):
        dry_run(**TUNE, space=space)


def test_the_flags_are_copied_to_the_cluster():
    assert vllm_flags.FILE in bundle.files().values()


@pytest.mark.parametrize(
    ("settings", "cores"),
    [({}, "3"), ({"tensor_parallel_size": 4}, "6"), ({"data_parallel_size": 2}, "6"), ({"api_server_count": 4}, "3")],
)
def test_an_engine_asks_for_a_core_for_each_process_within_the_smallest_node(tmp_path, settings, cores):
    spec = parse_spec({"model": "m", "gpu": "l4", "rate": 1})
    folders = ModelFolders("m", str(tmp_path), None, str(tmp_path), None, "")
    assert pod_resources(ENGINES["vllm"], spec, folders, settings)["cpu"] == cores


@pytest.mark.parametrize(("max_count", "cpu"), [(2, "1000m"), (4, "1000m"), (8, "500m"), (64, "250m")])
def test_a_router_asks_for_a_core_while_all_routers_fit_the_system_node(max_count, cpu):
    assert lab_of(GKE, gpus={"l4": GKE["gpus"]["l4"] | {"max_count": max_count}}).router_cpu == cpu
