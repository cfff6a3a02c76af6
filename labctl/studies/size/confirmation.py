"""The last step of `size` on the cluster: deploy what it recommends, and measure that at the required rate."""

from pathlib import Path
from typing import Any

from labctl.cluster import shared_state, workflow, workflow_status, workflow_watch
from labctl.cluster.current_step import Step
from labctl.cluster.gpu_meter import GpuMeter
from labctl.core.errors import InputError
from labctl.core.progress import Progress
from labctl.engines import engine_of
from labctl.files.atomic import write
from labctl.kube.client import owned_by
from labctl.kube.share import MOUNT
from labctl.models import lora
from labctl.spec.variants import variants_of
from labctl.store import run_folders
from labctl.studies.size import MAX_CONFIRMATIONS, Confirm, Size
from labctl.studies.size.recommendation import Candidate, sizing

# A confirmation sends load for at least this long and at least this many requests, but by default not for longer.
_SHORTEST_S, _FEWEST_REQUESTS, _LONGEST_S = 60, 1000, 300


def confirm_recommendation(spec: Size, step: Step, progress: Progress) -> None:
    names = [f"{step.benchmark}-confirm-{n}" for n in range(1, len(spec.workloads) * MAX_CONFIRMATIONS + 1)]
    for index, workload in enumerate(spec.workloads):
        _confirm_workload(spec, step, workload, names, index * MAX_CONFIRMATIONS, progress)


def _confirm_workload(
    spec: Size, step: Step, workload: str | None, names: list[str], first: int, progress: Progress
) -> None:
    """`names` are those of all the confirmations that the benchmark may start. This workload's begin at `first`."""
    obstacle = None
    for number in range(1, MAX_CONFIRMATIONS + 2):
        result = sizing([run for run in shared_state.runs_of(step.benchmark) if run.workload == workload])
        if not (best := result.best):
            return
        if best.confirmed or obstacle or number > MAX_CONFIRMATIONS or not spec.rate:
            break
        try:
            obstacle = _run_confirmation(spec, step, best, names[first + number - 1], names, progress)
        except InputError as error:
            obstacle = str(error)
    assert best
    run = next(each for each in result.runs if each.id == best.run)
    model = shared_state.read(step.folder / f"m{spec.model.index(run.model)}.json", lora.ModelFolders)
    narrowed = _spec_of(spec, best)
    lab = step.cluster.lab
    files = engine_of(narrowed).deployment_files(lab, narrowed, model, run.engine_settings, best.replicas or 1)
    with run_folders.RunFolder(Path(MOUNT), run) as folder:
        for name, text in files.items():
            write(folder.path / name, text)
        if spec.rate and not best.confirmed:
            run.notes.append(f"Not confirmed: {obstacle or f'{MAX_CONFIRMATIONS} smaller deployments missed the SLO'}.")
            folder.save()


def _spec_of(spec: Size, candidate: Candidate) -> Size:
    """With the candidate's own engine, settings and lengths."""
    return next(each.spec for each in variants_of(spec) if each.is_measured_by(candidate))


def _run_confirmation(
    spec: Size, step: Step, candidate: Candidate, name: str, all_names: list[str], progress: Progress
) -> str | None:
    """It is a workflow of its own, because the GPUs that it needs are known only now. Returns why it had no result."""
    cluster, budget = step.cluster, spec.budget
    if budget:
        benchmarks = [step.benchmark, *all_names]
        reservations = [each for owner in benchmarks for each in GpuMeter(cluster.kube, owner).reservations()]
        if (budget := budget - shared_state.cost(reservations, cluster.lab.scale_down_s)) <= 0:
            return "the budget is used up"
    if not cluster.kube.get("Workflow", name):  # An earlier attempt at this step may have created it.
        child = confirmation_spec(spec, candidate, budget).for_lab(cluster.lab)
        rendered = workflow.render_workflow(
            child, cluster.lab, name, under_mutex="synchronization" in step.workflow["spec"]
        )
        rendered["metadata"]["ownerReferences"] = owned_by(step.workflow)
        cluster.kube.create(rendered)
    progress.say(f"Confirming {candidate.replicas} × {candidate.label} at {spec.rate[0]:g} requests/s")
    try:
        ended = workflow_watch.follow_child(cluster, name, lambda states: None)
    finally:
        for pointer in shared_state.folder_of(name).glob("[!.]*.run"):
            shared_state.write(step.folder / f"{name}.run", shared_state.read(pointer, str))
    return next((reason.splitlines()[0] for reason in workflow_status.reasons(ended)), None)


def confirmation_spec(spec: Size, candidate: Candidate, budget: float | None) -> Confirm:
    duration_s = min(max(_SHORTEST_S, _FEWEST_REQUESTS / spec.rate[0]), spec.time_limit or _LONGEST_S)
    own: dict[str, Any] = {
        "confirms": candidate.run,
        "replicas": candidate.replicas,
        "duration": duration_s,
        "budget": budget,
    }
    narrowed = _spec_of(spec, candidate).changed(seed=None, deadline=None)
    return Confirm(**{name: getattr(narrowed, name) for name in narrowed.given & Confirm.fields.keys()} | own)
