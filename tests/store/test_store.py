import json
import resource
import shutil
import signal
from array import array
from pathlib import Path

import psutil
import pytest

from labctl.core.records import Record
from labctl.metrics.columns import RecordColumns
from labctl.metrics.point_summary import summarise
from labctl.store import run_folders
from tests.command import records, wait_until

FEW = "--concurrency 2 --requests 4 --input-tokens 16 --output-tokens 4"
STORES = Path(__file__).parents[1] / "data" / "stores"


def test_each_run_has_a_folder_of_its_own(labctl, serve, tmp_path):
    server = serve()
    labctl.draws_plots = True
    first, second = labctl.run(server, f"{FEW} --tag a"), labctl.run(server, FEW)
    assert labctl.stored() == [first, second]
    folder = tmp_path / "results" / "builtin-m-url" / first["id"]
    assert sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()) == [
        "manifest.json",
        "plots/000.png",
        "plots/summary.png",
        "records/000.parquet",
        "telemetry/000.parquet",
    ]
    assert all(plot.read_bytes().startswith(b"\x89PNG") for plot in (folder / "plots").iterdir())
    listing = labctl("runs --tag a").stdout
    assert (first["id"] in listing, second["id"] in listing) == (True, False)
    assert max(map(len, labctl(f"runs {first['id']}").stdout.splitlines()[:-1])) <= 80


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_after_a_signal_finished_points_are_complete_and_the_run_is_interrupted(labctl, serve, number):
    server = serve()
    process = labctl.start(f"bench --model m --url {server.url} --rate 100,0.1 --requests 8 --output-tokens 2")
    store = labctl.folder / "results"
    wait_until(lambda: store.exists() and any(run.points for run in run_folders.list_runs(store)[0]))
    assert labctl.stored()[0]["status"] == "running"
    workers = psutil.Process(process.pid).children()
    process.send_signal(number)
    labctl.finish(process, status=-number if number == signal.SIGKILL else 1)
    (run,) = labctl.stored()
    assert (run["status"], run["points"][0]["ok"], len(records(run))) == ("interrupted", 8, 8)
    assert not any(point["valid"] for point in run["points"][1:])
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in workers))


def test_when_the_disk_fills_the_figures_are_still_printed(labctl, serve):
    options = "--concurrency 1,200 --duration 1s --input-tokens 16 --output-tokens 8"
    printed = labctl.run(serve(), options, status=1, limits={resource.RLIMIT_FSIZE: (20_000, 20_000)})
    (run,) = labctl.stored()
    assert (len(printed["points"]), len(run["points"]), run["status"]) == (2, 1, "interrupted")
    assert len(records(run)) == run["points"][0]["ok"]
    assert not list(Path(run["path"]).rglob(".*"))


def test_a_store_that_cannot_be_written_is_refused_before_any_load(labctl, serve, tmp_path):
    (tmp_path / "results").touch()
    assert "cannot write results" in labctl.refusal(f"bench --model m --url {(server := serve()).url} {FEW}")
    assert server.log()["requests"] == []


@pytest.mark.parametrize("store", sorted(STORES.iterdir()), ids=lambda store: store.name)
def test_every_stored_format_opens_completely(store):
    (run,), damaged = run_folders.list_runs(store)
    assert not damaged
    for number, point in enumerate(run.points):
        rows = records({"path": run.path}, number)
        again = summarise(
            RecordColumns(Record(**row | {"gaps_s": array("f", row["gaps_s"]).tobytes()}) for row in rows), point.load
        )
        assert (again.ok, again.failures, again.output_tokens) == (point.ok, point.failures, point.output_tokens)
        assert (again.ttft_ms.p95, again.itl_ms.mean) == pytest.approx((point.ttft_ms.p95, point.itl_ms.mean))


@pytest.mark.parametrize(("manifest", "reason"), [("{", "truncated"), (json.dumps({"format_version": 99}), "newer")])
def test_a_damaged_or_newer_run_does_not_break_the_listing(labctl, tmp_path, manifest, reason):
    shutil.copytree(STORES / "1", tmp_path / "results")
    (bad := tmp_path / "results" / "group" / "run").mkdir(parents=True)
    (bad / "manifest.json").write_text(manifest)
    assert reason in labctl("runs").stderr
    assert len(labctl.stored()) == 1
