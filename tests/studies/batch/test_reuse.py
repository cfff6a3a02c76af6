"""When stored answers are used again."""

from types import SimpleNamespace

import pytest

from labctl.cluster import submission, workflow, workflow_status
from labctl.files.table_reader import TableFile
from labctl.lab.config import Lab
from labctl.studies.batch import cluster_batch
from labctl.studies.batch.answer_reuse import answer_folder, resume_or_begin
from labctl.studies.batch.batch_input import BatchInput
from labctl.studies.batch.batch_job import open_batch
from labctl.studies.batch.batch_summary import BatchResult
from tests.small_models import LOCAL
from tests.specs import parse_spec
from tests.standins import llama_server
from tests.studies.batch.conftest import table


def test_a_finished_batch_to_a_url_is_asked_anew(labctl, batch, echo):
    batch("input\na\n")
    echo.reply = lambda prompt, body: "from the new model"
    batch(None)
    assert table(labctl.folder / "out.csv")[1] == ["a", "from the new model"]


def test_answers_are_reused_if_the_output_could_not_be_written(batch, echo):
    echo.reply = lambda prompt, body: "x" * 40_000
    assert "write a .csv" in batch("input\na\n", "--model m --max-tokens 50000 --output o.xlsx", status=1).stderr
    batch(None, "--model m --max-tokens 50000")
    assert echo.prompts == ["a"]


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.delenv("LABCTL_API_KEY", raising=False)
    (tmp_path / "prompts").write_text('"a"\n"b"\n')

    def make(**options):
        given = parse_spec({"study": "batch", "model": "m", "url": "localhost:1", "results": tmp_path} | options)
        return given.changed(prompts=tmp_path / "prompts")

    return make


def test_only_the_same_request_finishes_a_batch(spec, monkeypatch, tmp_path):
    def tag(route, **options):
        monkeypatch.setenv("ROUTE", route)
        return resume_or_begin(spec(**{"header": ["X-Route: ${ROUTE}"]} | options))[0].tag[0]

    first = tag("secret-one")
    others = [tag("secret-two"), tag("secret-one", header=["X-Route: other"]), tag("secret-one", model=["m", "n"])]
    assert (tag("secret-one"), len({first, *others})) == (first, 4)
    assert not any("secret" in each.name or each.read_text() for each in tmp_path.glob("answers/unfinished/*"))


@pytest.mark.parametrize(("rows", "is_reused"), [(1, True), (2, False)])
def test_a_batch_of_version_0_2_goes_on_only_if_it_is_unfinished(spec, rows, is_reused):
    (folder := answer_folder(spec(), "m", "")).mkdir(parents=True)
    (folder / "old.jsonl").write_text("".join(f'{{"row":{row},"text":"x"}}\n' for row in range(rows)))
    assert (answer_folder(resume_or_begin(spec())[0], "m", "") == folder) is is_reused


def test_known_weights_are_not_asked_twice_and_new_weights_are(labctl):
    labctl.environment["PATH"] = f"{llama_server.install(labctl.folder / 'bin')}:{labctl.environment['PATH']}"
    (labctl.folder / "in.csv").write_text("input\nhi\n")
    (weights := labctl.folder / "m.gguf").touch()
    line = f"batch in.csv --model {weights} {LOCAL} --max-tokens 2"
    labctl(line)
    assert "reusing 1 answers" in labctl(line).stderr
    weights.write_text("new")
    assert "1 rows answered" in labctl(line).stderr


def test_a_detached_batch_to_a_url_is_joined_until_it_is_finished(spec, tmp_path, monkeypatch):
    lab, submitted = Lab.with_any_gpu(), []

    def submit(cluster, plan):
        submitted.append(workflow.render_workflow(plan.spec, lab, name := f"batch-{len(submitted)}", plan.branches))
        return name

    monkeypatch.setattr(submission, "submit", submit)
    monkeypatch.setattr(workflow_status, "find", lambda kube: submitted)
    (tmp_path / "in.csv").write_text("input\nhi\n")
    names = []
    for finishes in (False, True, False):
        with open_batch(
            spec(in_cluster=True), BatchInput(TableFile(tmp_path / "in.csv")), tmp_path / "out.csv"
        ) as batch:
            names.append(cluster_batch.submit(batch, SimpleNamespace(kube=None, say=print), lab))
            if finishes:
                batch.finish(BatchResult("out.csv", None, "out.html", models=[]))
    assert names == ["batch-0", "batch-0", "batch-1"]
