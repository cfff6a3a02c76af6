"""A new engine takes one module, its manifest and one line in the table."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import jinja2
import pytest

from labctl import engines
from labctl.cluster import workflow
from labctl.core.errors import CrashError, InputError
from labctl.sites.local import LocalSite
from labctl.system import templates
from tests.engines.toy_engine import MANIFEST, ROOT, Toy
from tests.labs import EXISTING, lab_of
from tests.releases import release_of
from tests.specs import parse_spec


@pytest.fixture(autouse=True)
def toy(monkeypatch, tmp_path):
    monkeypatch.setitem(engines.ENGINES, "toy", Toy())
    environment = templates._ENVIRONMENT
    loaders = [jinja2.DictLoader({"kubernetes/toy/engine.yaml.j2": MANIFEST}), environment.loader]
    monkeypatch.setattr(environment, "loader", jinja2.ChoiceLoader(loaders))
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps({"max_position_embeddings": 4096}))
    monkeypatch.chdir(tmp_path)


def spec_on(gpu, **fields):
    # The option's choices were read from the table before Toy was added to it.
    return parse_spec({"model": "model", "gpu": gpu, "concurrency": 2} | fields).changed(engine="toy")


def test_it_is_measured_on_this_machine(tmp_path):
    program = (
        "import runpy, labctl.engines, tests.engines.toy_engine as toy\n"
        "labctl.engines.ENGINES['toy'] = toy.Toy()\n"
        "runpy.run_module('labctl', run_name='__main__')"
    )
    options = "--model model --gpu local --engine toy --concurrency 2 --requests 4 --warmup 0 --output-tokens 2"
    result = subprocess.run(
        [sys.executable, "-c", program, "bench", "--json", "--results=results", *options.split()],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    (run,) = json.loads(result.stdout)["runs"]
    assert (run["engine"], run["engine_settings"]["max_num_seqs"], run["points"][0]["ok"]) == ("toy", 2, 4)


def test_its_settings_are_checked():
    with pytest.raises(InputError, match="Toy has no setting max_num_seq; did you mean max_num_seqs"):
        LocalSite(spec_on("local", set={"max_num_seq": 1}), "model", print)
    with pytest.raises(InputError, match="Toy runs as one replica only"):
        spec_on("l4", replicas=2)


def test_its_crash_is_explained(tmp_path):
    site = LocalSite(spec_on("local"), "model", print)
    crash = pytest.raises(CrashError, match="Toy exited with status 3: unlucky")
    with crash, site.serving(100, tmp_path, {"threads": 13}):
        pass


def test_it_is_rendered_for_the_cluster(tmp_path):
    created, lab = [], lab_of(EXISTING, gpus={"l4": {"node_selector": {"pool": "l4"}}})
    spec = spec_on("l4").for_lab(lab)
    assert workflow.render_workflow(spec, lab, "w")["kind"] == "Workflow"
    cluster = SimpleNamespace(lab=lab, kube=SimpleNamespace(create=created.append))
    release = release_of(cluster, spec, tmp_path / "model", labels={"labctl.dev/owner": "1"})
    release.engine.install(release)
    (deployment,) = created
    pod = deployment["spec"]["template"]["spec"]
    assert deployment["metadata"] == {"name": "e-m", "labels": {"labctl.dev/owner": "1"}}
    assert (pod["nodeSelector"], pod["containers"][0]["command"]) == (
        {"pool": "l4"},
        ["toy", str(tmp_path / "model"), 2, 8000],
    )
    assert pod["containers"][0]["resources"]["requests"] == {"cpu": "2", "memory": "5Gi", "nvidia.com/gpu": 1}
