import pytest
import yaml

from labctl.cluster import workflow
from labctl.cluster.workflow import Branch
from labctl.core.errors import InputError
from labctl.studies.size.confirmation import confirmation_spec
from labctl.studies.size.recommendation import Candidate
from labctl.studies.study_table import parse_resource, spec_of_workflow
from tests.cluster.test_workflow import lint
from tests.labs import EXISTING, lab_of

POOLS = {
    "l4": {"node_selector": {"pool": "l4"}, "max_count": 2, "per_node": 2},
    "h100-sxm": {"node_selector": {"pool": "h100"}, "max_count": 8, "per_node": 4},
}
LAB = lab_of(EXISTING, gpus=POOLS)


def resource(**fields):
    return parse_resource({"model": "org/m", "gpu": "l4", "rate": 1} | fields).for_lab(LAB)


def semaphores_taken(rendered):
    """For each branch, the keys of the semaphores on its way to `measure`."""
    templates = {each["name"]: each for each in rendered["spec"]["templates"]}

    def keys(name):
        (semaphore,) = templates[name]["synchronization"]["semaphores"]
        key = semaphore["configMapKeyRef"]["key"].replace("{{inputs.parameters.gpu}}", "gpu")
        return [key] if name == "measure" else [key, *keys(templates[name]["steps"][0][0]["template"])]

    return {task["name"]: keys(task["template"]) for task in templates["matrix"]["dag"]["tasks"] if "depends" in task}


def test_each_variant_holds_its_own_gpus_behind_the_gate_of_the_widest(tmp_path):
    spec = resource(gpu=["l4", "h100-sxm"], vary={"tensor_parallel_size": [1, 2, 4]})
    rendered = workflow.render_workflow(spec, LAB, "w")
    assert semaphores_taken(rendered) == {
        "m0-m-l4-tensor-parallel-size-1": ["gpu"],
        "m0v1-m-l4-tensor-parallel-size-2": ["gpu.2", "gpu", "gpu"],
        "m0v2-m-l4-tensor-parallel-size-4": ["gpu"],  # The lab cannot run it, and its step says so.
        "m0-m-h100-sxm-tensor-parallel-size-1": ["gpu"],
        "m0v1-m-h100-sxm-tensor-parallel-size-2": ["gpu.4", "gpu", "gpu"],
        "m0v2-m-h100-sxm-tensor-parallel-size-4": ["gpu.4", *["gpu"] * 4],
    }
    lint(tmp_path, yaml.safe_dump(rendered))


@pytest.mark.parametrize(
    "fields",
    [
        {"engine": ["vllm", "triton"], "vary": ["max_num_seqs=2,4", "input_tokens=64,128"]},
        {"gpu": [], "url": {"a.b": "h:1", "c_d": "h:2"}, "in_cluster": True, "vary": {"output_tokens": "8,16"}},
    ],
)
def test_a_step_finds_its_own_variant_in_the_workflow(fields):
    spec = resource(**fields)
    stored, branches = spec_of_workflow(workflow.render_workflow(spec, LAB, "w")), workflow.branches(spec)
    assert len({each.task(stored) for each in branches}) == len({each.key for each in branches}) == len(branches) > 3
    for branch in branches:
        assert Branch.parse(branch.place, branch.gpu).variant(stored) == branch.variant(spec)
    assert stored.for_rerun().branches_to_rerun(branches[1:2]) == branches[1:2]


def test_the_command_skips_what_the_lab_cannot_run_and_allows_time_for_the_rest():
    said, spec = [], resource(vary="tensor_parallel_size=4,2,1", gpu="l4")
    assert spec.deadline > 2 * resource().deadline - 3600
    spec = spec.changed(vary={"pipeline_parallel_size": [4, 2]})
    assert spec.plan_workflow(LAB, said.append, dry_run=True).branches == [Branch(0, "l4", combination=1)]
    assert said[0].startswith("Skipping org/m on l4 pipeline_parallel_size=4: each engine needs 4 GPUs")


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ("max_num_seq=2,4", "max_num_seqs"),
        ("kv_cache_dtype=auto,fp9", "fp9"),
        ("quantization=null,fp88", "fp88"),
        ("tensor_parallel_size=4,8", "each engine needs 8 GPUs"),
    ],
)
def test_a_typo_or_a_matrix_with_nothing_to_run_is_refused_before_a_workflow_exists(vary, message):
    with pytest.raises(InputError, match=message):
        resource(vary=vary)


def test_a_confirmation_has_the_settings_and_lengths_of_the_winner():
    spec = resource(study="size", slo="ttft=1s", vary=["max_num_seqs=2,4", "input_tokens=64,128"])
    winner = Candidate(gpu="l4", model="org/m", variant="max_num_seqs=4", workload="input_tokens=128", replicas=2)
    child = confirmation_spec(spec, winner, None).for_lab(LAB)
    (branch,) = workflow.branches(child)
    own = branch.variant(spec_of_workflow(workflow.render_workflow(child, LAB, "w"))).spec
    assert (own.set, own.input_tokens, own.replicas) == ({"max_num_seqs": 4}, 128, 2)
    assert (own.variant, own.workload) == (winner.variant, winner.workload)
