"""Each study has its own spec, from which its options, its files and the CRD come."""

import json
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from labctl.cli.main import main
from labctl.cli.options import study_command
from labctl.cli.study import run_options, run_study
from labctl.cluster import workflow
from labctl.core.errors import InputError
from labctl.core.notation import flag
from labctl.core.results import Load
from labctl.spec.base import Section, option
from labctl.spec.load import PointLength
from labctl.spec.target import MetricsUrlOption
from labctl.spec.value_types import Tokens
from labctl.store import run_folders
from labctl.studies import study_table
from labctl.studies.size.confirmation import confirmation_spec
from labctl.studies.size.recommendation import Candidate
from labctl.studies.study_types import LoadStudy
from tests.labs import EXISTING, lab_of
from tests.specs import parse_spec

LAB = lab_of(EXISTING)
OLD_RUNS = sorted((Path(__file__).parents[1] / "data" / "stores" / "1").glob("*/*/manifest.json"))
SIZE = {"study": "size", "model": "m", "gpu": "l4", "slo": "ttft=1s", "rate": 20}


@pytest.mark.parametrize("name", sorted(study_table.STUDIES.keys() & main.commands.keys()))
def test_a_command_has_an_option_for_each_field(name):
    flags = {each for parameter in main.commands[name].params for each in parameter.opts}
    assert set(map(flag, study_table.STUDIES[name].options())) <= flags


def test_the_crd_offers_exactly_the_fields_that_some_study_accepts():
    accepted = {name for study in study_table.resource_studies().values() for name in study.options()}
    schema = study_table.resource_schema()
    assert schema.keys() == accepted - {"results"} | {"study"}
    assert "temperature" not in schema
    assert (schema["replicas"]["type"], schema["in_cluster"]["type"], schema["tool"]["type"]) == (
        "integer",
        "boolean",
        "string",
    )
    assert "type" not in schema["rate"]


@pytest.mark.parametrize("study", ["batch", "confirm", "other"])
def test_a_resource_names_only_a_study_that_stores_runs_for_the_user(study):
    with pytest.raises(InputError, match="study must be one of bench, calibrate, size, tune"):
        study_table.parse_resource(SIZE | {"study": study})


def test_another_studys_field_is_refused_unless_it_has_its_default():
    assert parse_spec({}, SIZE | {"turns": 1, "speed": [1.0], "max_duration": 120.0, "temperature": 0}).rate == [20]
    with pytest.raises(InputError, match="--speed does not apply to size"):
        parse_spec({}, SIZE | {"speed": [2]})
    with pytest.raises(InputError, match="--copies does not apply to size"):
        parse_spec({}, SIZE | {"copies": {"m": "/work/other"}})


@pytest.mark.parametrize("manifest", OLD_RUNS, ids=lambda path: path.parent.name)
def test_a_spec_that_an_earlier_release_stored_is_a_valid_spec_file(manifest):
    run = run_folders.read_run(manifest.parent)
    if not run.imported_from:
        assert parse_spec({}, run.spec) == study_table.spec_of(run)
    assert study_table.spec_of(run).model == [run.model]


def test_a_limit_that_the_user_wrote_in_a_file_is_kept():
    bench = {"model": "m", "url": "localhost:1", "rate": 1, "max_duration": 120}
    assert parse_spec({}, bench).max_duration == 120
    with pytest.raises(InputError, match="--max-duration does not apply"):
        parse_spec({}, bench | {"requests": 5})


def test_a_confirmation_of_an_earlier_release_is_linked_to_its_search(tmp_path):
    manifest = json.loads(OLD_RUNS[0].read_text()) | {"study": "confirm"}
    manifest["spec"]["tag"] = ["mine", "confirms-20270101-000000-abcdef"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert run_folders.read_run(tmp_path).confirms == "20270101-000000-abcdef"


def test_a_changed_spec_is_checked_again():
    with pytest.raises(InputError, match="needs --slo"):
        parse_spec(SIZE).changed(slo={})


def test_a_confirmation_sends_the_rate_with_the_lengths_of_a_trace():
    search = parse_spec(SIZE | {"trace": "/work/t.csv", "time_limit": "100s", "tag": "mine"}).for_lab(LAB)
    child = confirmation_spec(search, Candidate(gpu="l4", model="m", run="id", replicas=3), None).for_lab(LAB)
    child = study_table.spec_of_workflow(workflow.render_workflow(child, LAB, "w"))
    assert (child.loads, child.length, child.replays_trace) == ([Load(rate=20)], PointLength(duration_s=60), False)
    assert (child.confirms, child.replicas, child.tag, child.load_tool) == ("id", 3, ["mine"], "builtin")


class Ping(LoadStudy, MetricsUrlOption):
    name = command = "ping"
    outline = length_text = "a few requests"

    count: Tokens = option(Section.LOAD, "N", "How many.", default=3)

    def run(self, experiment):
        with experiment.load_tester() as tester:
            experiment.store(tester.measure(Load(concurrency=1), PointLength(requests=self.count)))

    def time_per_model_s(self, trace_s):
        return 60

    def figures(self, run, label):
        return [label]


def test_a_new_study_needs_one_class_and_a_line_in_the_table(monkeypatch, serve, tmp_path):
    monkeypatch.setitem(study_table.STUDIES, Ping.name, Ping)

    @study_command(Ping)
    @run_options
    def ping(**options):
        run_study(Ping, **options)

    line = f"--model m --url {serve().url} --count 5 --output-tokens 2 --results {tmp_path}"
    assert isinstance(ping, click.Command)
    CliRunner().invoke(ping, line, catch_exceptions=False)
    (run,), _ = run_folders.list_runs(tmp_path)
    assert (run.study, run.status, run.points[0].ok, study_table.spec_of(run).count) == ("ping", "complete", 5, 5)

    assert study_table.resource_schema()["count"]["type"] == "integer"
    spec = study_table.parse_resource({"study": "ping", "model": "m", "gpu": "l4", "count": 7}).for_lab(LAB)
    assert study_table.spec_of_workflow(workflow.render_workflow(spec, LAB, "w")) == spec
