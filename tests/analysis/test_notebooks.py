import json
import os
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from labctl.system import bundle
from tests.analysis.stores import add_searches

NOTEBOOKS = sorted((bundle.ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_kept_without_outputs(path):
    assert not any(cell.get("outputs") for cell in json.loads(path.read_text())["cells"])


@pytest.mark.parametrize(
    "path",
    [NOTEBOOKS[0], *(pytest.param(path, marks=pytest.mark.slow) for path in NOTEBOOKS[1:])],
    ids=lambda path: path.stem,
)
def test_a_notebook_runs(path, store, monkeypatch):
    add_searches(store)
    monkeypatch.setenv("LABCTL_RESULTS", str(store))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbclient.execute(nbformat.read(path, as_version=4))
    kinds = {kind for cell in notebook.cells for output in cell.get("outputs", []) for kind in output.get("data", {})}
    assert {"image/png", "text/html"} <= kinds


@pytest.mark.slow
def test_jupyterlab_opens_on_the_local_store_and_keeps_edits(labctl, store, page):
    (store / "notebooks").mkdir()
    (store / "notebooks" / NOTEBOOKS[1].name).write_text("edited")
    process = labctl.start("open jupyter")
    login = dict(process.stdout.readline().split() for _ in range(2))
    page.goto(f"{login['Address']}/{NOTEBOOKS[0].name}")
    page.get_by_label("Password or token").first.fill(login["Token"])
    page.keyboard.press("Enter")
    page.get_by_text("| Idle").wait_for(timeout=90_000)
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator('.lm-Menu [data-command="runmenu:run-all"]').click()
    page.get_by_text("l4 is the cheapest").wait_for(timeout=90_000, state="attached")
    assert (store / "notebooks" / NOTEBOOKS[1].name).read_text() == "edited"
    process.terminate()
    labctl.finish(process)
