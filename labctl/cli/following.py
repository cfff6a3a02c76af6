"""A study on the cluster, as its command starts it, follows it and shows its results."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from labctl.cli.lab import connect
from labctl.cli.terminal import complain, print_json

if TYPE_CHECKING:
    from labctl.cli.presenting import Presenter
    from labctl.cluster.submission import Prepared
    from labctl.lab.cluster import Cluster
    from labctl.lab.config import Lab
    from labctl.spec.spec import Spec


def lab_or_any(lab_file: Path) -> "Lab":
    """With no lab.yaml, any GPU of the catalog will do, in a lab such as `up` makes in a cloud."""
    from labctl.lab.config import Lab
    from labctl.lab.lab_file import read_lab

    return read_lab(lab_file) if lab_file.exists() else Lab.model_construct(provider="gke")


def print_workflow(given: "Spec", prepared: "Prepared", lab: "Lab", as_json: bool) -> None:
    """The workflow that the command would submit, after the same checks."""
    from labctl.cluster import submission, workflow
    from labctl.system import templates

    branches, _ = submission.fitting(given, prepared, lab, complain, dry_run=True)
    rendered = workflow.workflow(prepared.spec, lab, workflow.new_name(given.study), branches)
    print_json(rendered) if as_json else click.echo(templates.dump(rendered), nl=False)


def run_on_cluster(spec: "Spec", lab_file: Path, dry_run: bool, detach: bool, as_json: bool) -> int:
    from labctl.cli.presenting import Presenter
    from labctl.cluster import submission
    from labctl.studies.size.recommendation import Option

    prepared = submission.prepare(spec, lab := lab_or_any(lab_file))
    if dry_run:
        print_workflow(spec, prepared, lab, as_json)
        return 0
    branches, misfits = submission.fitting(spec, prepared, lab, complain)
    skipped = [Option(gpu=gpu, model=model, problem=reason) for model, gpu, reason in misfits]
    cluster = connect(lab_file).to_be_used(lab_file)
    name = submission.submit(cluster, prepared, branches)
    return see_through(cluster, name, spec.results, detach, Presenter(spec.study, as_json, skipped))


def followed(cluster: "Cluster", name: str, cancels: bool) -> dict[str, Any] | None:
    """The workflow once it is over. Ctrl-C `cancels` one that this command began, as it would a local run."""
    from labctl.cli.progress_display import branch_progress
    from labctl.cluster import submission, workflow_status

    try:
        if cancels:
            complain(f"Benchmark {name}; `labctl open argo` shows it.")
        with branch_progress() as show:
            return submission.follow(cluster, name, show)
    except KeyboardInterrupt:
        if not cancels:
            raise
    workflow_status.stop(cluster.kube, name, "cancelled")
    complain("Cancelled. Waiting for what is finished; another Ctrl-C leaves it on the share.")
    return followed(cluster, name, cancels=False)


def leave(name: str, as_json: bool, way_back: str) -> None:
    print_json({"benchmark": name}) if as_json else click.echo(name)
    complain(way_back)


def see_through(cluster: "Cluster", name: str, results: Path | str | None, detach: bool, presenter: "Presenter") -> int:
    if detach:
        leave(name, presenter.as_json, f"`labctl jobs attach {name}` follows it and copies the results home.")
        return 0
    return gather(cluster, name, results, presenter, cancels=True)


def gather(
    cluster: "Cluster", name: str, results: Path | str | None, presenter: "Presenter", cancels: bool = False
) -> int:
    from labctl.cluster import submission, workflow_status
    from labctl.store import run_folders

    ended, store = followed(cluster, name, cancels), run_folders.root(results)
    for path in submission.bring_home(cluster, name, store, "run").values():
        if (store / path / run_folders.MANIFEST).exists():
            presenter.add(run_folders.read_run(store / path))
    status, reasons = presenter.conclude(), workflow_status.reasons(ended)
    for reason in reasons:
        complain(f"Error: {reason}")
    if name.startswith("batch-"):
        complain("Its own `labctl batch` command, run again, writes the output.")
    elif reasons and ended:
        complain(f"`labctl jobs rerun {name}` runs only what failed.")
    return status or int(bool(reasons))
