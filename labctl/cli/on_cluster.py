"""How a command starts a study on the cluster, follows it and shows its results."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from labctl.cli.lab_connection import connect
from labctl.cli.terminal import print_json, print_stderr
from labctl.studies.study_types import LoadStudy, Study

if TYPE_CHECKING:
    from labctl.cli.presenter import Presenter
    from labctl.lab.cluster import Cluster
    from labctl.lab.config import Lab


def lab_or_any(lab_file: Path) -> "Lab":
    """Without a lab file, any GPU of the catalog is accepted, in a lab like one that `up` creates in a cloud."""
    from labctl.lab.config import Lab
    from labctl.lab.lab_file import read_lab

    return read_lab(lab_file) if lab_file.exists() else Lab.with_any_gpu()


def print_workflow(spec: Study, lab_file: Path, as_json: bool) -> None:
    """The workflow that the command would submit, after the same checks."""
    from labctl.cluster import workflow
    from labctl.system import templates

    plan = spec.plan_workflow(lab := lab_or_any(lab_file), print_stderr, dry_run=True)
    rendered = workflow.render_workflow(plan.spec, lab, workflow.new_name(spec.name), plan.branches)
    print_json(rendered) if as_json else click.echo(templates.dump(rendered), nl=False)


def run(spec: LoadStudy, lab_file: Path, detach: bool, as_json: bool) -> int:
    from labctl.cli.presenter import Presenter
    from labctl.cluster import submission

    plan = spec.plan_workflow(lab_or_any(lab_file), print_stderr)
    cluster = connect(lab_file).for_new_work(lab_file)
    name = submission.submit(cluster, plan)
    return follow_or_detach(cluster, name, spec.results, detach, Presenter(spec, as_json, plan.misfits))


def follow(cluster: "Cluster", name: str, cancel_on_interrupt: bool) -> dict[str, Any] | None:
    """Returns the workflow once it has ended."""
    from labctl.cli.progress_display import branch_progress
    from labctl.cluster import workflow_status, workflow_watch

    try:
        if cancel_on_interrupt:
            print_stderr(f"Benchmark {name}; `labctl open argo` shows it.")
        with branch_progress() as show:
            return workflow_watch.follow(cluster, name, show)
    except KeyboardInterrupt:
        if not cancel_on_interrupt:
            raise
    workflow_status.stop(cluster.kube, name, "cancelled")
    print_stderr("Cancelled. Waiting to download the finished results; another Ctrl-C leaves them on the share.")
    return follow(cluster, name, cancel_on_interrupt=False)


def print_detached(name: str, as_json: bool, how_to_return: str) -> None:
    print_json({"benchmark": name}) if as_json else click.echo(name)
    print_stderr(how_to_return)


def follow_or_detach(
    cluster: "Cluster", name: str, results: Path | str | None, detach: bool, presenter: "Presenter"
) -> int:
    if detach:
        print_detached(name, presenter.as_json, f"`labctl jobs attach {name}` follows it and downloads the results.")
        return 0
    return collect(cluster, name, results, presenter, cancel_on_interrupt=True)


def collect(
    cluster: "Cluster", name: str, results: Path | str | None, presenter: "Presenter", cancel_on_interrupt: bool = False
) -> int:
    """Follows the workflow, downloads its runs and shows them. Returns the exit status."""
    from labctl.cluster import workflow_status, workflow_watch
    from labctl.store import run_folders

    ended, store = follow(cluster, name, cancel_on_interrupt), run_folders.root(results)
    for path in workflow_watch.download(cluster, name, store, "run").values():
        if (store / path / run_folders.MANIFEST).exists():
            presenter.add(run_folders.read_run(store / path))
    status, reasons = presenter.conclude(), workflow_status.reasons(ended)
    for reason in reasons:
        print_stderr(f"Error: {reason}")
    if advice := presenter.spec.advice_after_workflow(name, failed=bool(reasons and ended)):
        print_stderr(advice)
    return status or int(bool(reasons))
