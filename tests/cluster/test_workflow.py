import json
import re
import subprocess
from types import SimpleNamespace

import pytest
import yaml

from labctl.cluster import shared_state, workflow
from labctl.core.errors import InputError
from labctl.core.gpus import CATALOG
from labctl.engines import ENGINES
from labctl.engines.vllm import vllm_model, vllm_settings, vllm_stack
from labctl.kube.helm import Helm
from labctl.lab.cluster import render
from labctl.models.lora import ModelFolders
from labctl.studies.study_table import spec_of_workflow
from tests.labs import EXISTING, GKE, lab_of
from tests.releases import release_of
from tests.specs import parse_spec
from tests.testbed.tools import real_chart, tool

LAB = lab_of(EXISTING, gpus={"l4": {"node_selector": {"pool": "l4"}, "max_count": 4, "per_node": 2, "price": 0.5}})
ODD = 'say "{{workflow.name}}" $(HOME) \\ \n 🦙 \u2028 << x >>'
BASE = "bench --dry-run --model Qwen/Qwen3-8B --rate 1,5"


def lint(tmp_path, text):
    (tmp_path / "linted.yaml").write_text(text)
    result = subprocess.run(
        [tool("argo"), "lint", "--offline", tmp_path / "linted.yaml"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def resolved(**fields):
    return parse_spec({"model": "org/m", "gpu": "l4", "rate": 1} | fields).for_lab(LAB)


@pytest.mark.parametrize(
    "options",
    [
        "--gpu RTX-4090,a100_80",
        "--gpu l4 --replicas 2 --set tensor_parallel_size=2 --budget 5 --price l4=1 --tool aiperf",
        "--url engine.team.svc:8000 --in-cluster --prompts-configmap prompts/input.jsonl",
    ],
)
def test_a_dry_run_needs_no_lab_and_prints_a_workflow_that_lints(labctl, tmp_path, options):
    result = labctl(f"{BASE} {options}")
    assert (yaml.safe_load(result.stdout)["kind"], result.stderr, list(tmp_path.iterdir())) == ("Workflow", "", [])
    lint(tmp_path, result.stdout)


def test_the_uis_templates_lint(tmp_path):
    templates = render(lab_of(GKE), "workflows/templates")
    assert len(templates) == 3
    lint(tmp_path, "\n---\n".join(map(json.dumps, templates)))


def test_the_load_comes_from_the_cpu_pool_with_cpu_reserved():
    lab = lab_of(GKE)
    rendered = workflow.render_workflow(parse_spec({"model": "m", "gpu": "l4", "rate": 1}).for_lab(lab), lab, "w")
    (measure,) = (each for each in rendered["spec"]["templates"] if each["name"] == "measure")
    assert measure["nodeSelector"] == {"labctl.dev/pool": "load"}
    assert measure["container"]["resources"]["requests"]["cpu"] == "2"
    assert rendered["spec"]["activeDeadlineSeconds"] > 0


def test_the_users_text_reaches_the_steps_whole_and_nothing_that_is_substituted(tmp_path):
    spec = parse_spec({"model": ODD, "url": "a", "in_cluster": True, "rate": 1, "body": {"stop": ODD}}).for_lab(LAB)
    rendered = workflow.render_workflow(spec, LAB, "w")
    assert spec_of_workflow(rendered) == spec
    assert "$(" not in json.dumps(rendered["spec"])
    assert set(re.findall(r"\{\{(.*?)\}\}", json.dumps(rendered["spec"]))) == {
        "workflow.name",
        "inputs.parameters.model",
        "inputs.parameters.gpu",
    }
    assert json.dumps(rendered["spec"]).count("{{workflow.name}}") == 1
    lint(tmp_path, yaml.safe_dump(rendered))


def test_a_large_matrix_of_odd_names_has_distinct_tasks_and_fits(labctl, tmp_path):
    models = [f"--model={n}.Org_/{'Very.Long_Name-' * 6}x" for n in range(20)]
    text = labctl(f"bench --dry-run --gpu {','.join(CATALOG[:10])} --rate 1,2,3,4,5,6,7,8,9,10", *models).stdout
    names = [task["name"] for task in yaml.safe_load(text)["spec"]["templates"][0]["dag"]["tasks"]]
    assert len(set(names)) == 220
    assert all(re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", name) for name in names)
    assert len(text) < 100_000
    lint(tmp_path, text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gpu rtx409", "did you mean rtx4090?"),
        ("--gpu a100", "did you mean a100-80-sxm or a100-40-sxm or a100-80 or a100-40?"),
        ("--gpu l4,local", "--gpu local cannot be combined with"),
        ("--gpu l4 --set max_num_seq=8", "did you mean max_num_seqs?"),
        ("--gpu l4 --set hf_token=x", "may hold a secret"),
        ("--gpu l4 --set quantization=int4", "this vLLM has no quantization int4"),
        ("--gpu l4 --budget 5", "--budget needs the price of l4"),
        ("--gpu l4 --turns 3", "pass --tool builtin"),
        ("--gpu l4 --model 'a b'", "neither a folder nor a hub id"),
        ("--gpu l4 --prompts nowhere.txt", "cannot read nowhere.txt"),
        ("--gpu local --replicas 2", "--replicas applies only on the cluster"),
        ("--url a --in-cluster --tool builtin --header 'X-Key: abc'", "may hold a secret"),
    ],
)
def test_wrong_input_is_refused_before_a_workflow_exists(labctl, options, message):
    assert message in labctl.refusal(f"{BASE} {options}")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gpu": "t4"}, "not in this lab; there are l4"),
        ({"replicas": 3, "set": {"tensor_parallel_size": 2}}, "needs 6 × l4, and the lab allows 4"),
        ({"set": {"tensor_parallel_size": 4}}, "4 GPUs on one node"),
    ],
)
def test_what_the_lab_cannot_hold_is_refused(fields, message):
    with pytest.raises(InputError, match=message):
        resolved(**fields)


def test_the_budget_counts_start_up_and_each_nodes_scale_down():
    holds = [
        shared_state.Reservation("l4", 6, side_by_side=2, since_s=0, until_s=until_s) for until_s in (600, 1200, 1800)
    ]
    assert shared_state.cost(holds, scale_down_s=600) == pytest.approx(6 + 2)


def test_a_setting_inside_another_keeps_its_spelling():
    given = {"speculative_config.num_speculative_tokens": 3, "hf_overrides.use_cache": False, "enforce_eager": False}
    assert vllm_settings.arguments(vllm_settings.parse(given | {"disable_log_stats": False})) == [
        "--speculative-config.num_speculative_tokens=3",
        "--hf-overrides.use_cache=false",
        "--no-enforce-eager",
    ]


def test_the_real_stack_gets_every_setting(tmp_path):
    with (tmp_path / "weights").open("wb") as sparse:
        sparse.truncate(16 << 30)
    given = {"tensor_parallel_size": 2, "max_model_len": 1048576, "quantization": "fp8", "chat_template": ODD}
    spec = resolved(replicas=2, set=given | {"enforce_eager": True, "hf_overrides": {"a": 1}}, resources={"cpu": "7"})
    lab = LAB.model_copy(update={"mirrors": LAB.mirrors.model_copy(update={"images": "mirror.example.org"})})
    release = release_of(SimpleNamespace(lab=lab), spec, tmp_path, labels={"labctl.dev/owner": "123"})
    values = vllm_stack.values_for_lab(release)
    found = Helm(print).render(real_chart("vllm"), "e-m", "labctl", values, "1.34.3")
    router, deployment = sorted(
        (each for each in found if each["kind"] == "Deployment"), key=lambda d: d["metadata"]["name"]
    )

    assert (
        router["metadata"]["labels"]["labctl.dev/owner"]
        == deployment["metadata"]["labels"]["labctl.dev/owner"]
        == "123"
    )
    assert "release=e-m" in router["spec"]["template"]["spec"]["containers"][0]["args"]
    assert "limits" not in router["spec"]["template"]["spec"]["containers"][0]["resources"]
    pod = deployment["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["image"] == "mirror.example.org/vllm/vllm-openai:v0.33.0"
    assert {
        *(str(tmp_path), "--enable-prefix-caching", "--max-model-len=1048576", "--quantization=fp8", "--enforce-eager"),
        *('--hf-overrides={"a": 1}', "--served-model-name=org/m", f"--chat-template={ODD.replace('$', '$$')}"),
    } <= set(container["command"])
    assert container["resources"]["requests"] == {"cpu": "7", "memory": "12Gi", "nvidia.com/gpu": 2}
    assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/dev/shm", "/work"]
    assert (container["startupProbe"]["periodSeconds"], container["startupProbe"]["initialDelaySeconds"]) == (1, 1)
    assert ("livenessProbe" in container, "runtimeClassName" in pod, pod["securityContext"]["runAsUser"]) == (
        False,
        False,
        1000,
    )
    assert '"key": "pool"' in json.dumps(pod["affinity"])
    assert (deployment["spec"]["replicas"], pod["tolerations"][0]["key"]) == (2, "nvidia.com/gpu")


def test_the_real_stack_takes_the_values_that_a_user_gets(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"r": 24, "bias": "none"}')
    (tmp_path / "config.json").write_text("{}")
    folders = ModelFolders("org/base", str(tmp_path), str(tmp_path), str(tmp_path), "c0ffee", "")
    values = yaml.safe_load(
        ENGINES["vllm"].deployment_files(
            LAB, spec := resolved(), folders, vllm_settings.sized(spec, {}, 640, {}), replicas=3
        )["values.yaml"]
    )
    found = Helm(print).render(real_chart("vllm"), "mine", "default", values, "1.34.3")
    engine, _ = sorted(
        (each["spec"] for each in found if each["kind"] == "Deployment"), key=lambda each: -each["replicas"]
    )
    command = engine["template"]["spec"]["containers"][0]["command"]
    assert (engine["replicas"], command[2], "c0ffee" in command) == (3, "org/base", True)
    assert {"--enable-lora", "--max-lora-rank=32", json.dumps({"name": spec.model[0], "path": str(tmp_path)})} <= set(
        command
    )


@pytest.mark.parametrize(
    ("config", "token", "why"),
    [({"use_dora": True}, 9, "use_dora"), ({"init_lora_weights": "pissa"}, 9, "pissa"), ({}, 10, "new tokens")],
)
def test_an_adapter_that_vllm_would_refuse_or_cut_down_is_refused_first(tmp_path, config, token, why):
    files = {"adapter_config": config, "config": {"vocab_size": 10}, "tokenizer": {"added_tokens": [{"id": token}]}}
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=why):
        vllm_model.adapter_settings(resolved(), ModelFolders("org/base", *[str(tmp_path)] * 3, None, ""))
