"""The last step of `size` on the cluster: deploy what it recommends, and measure that at the rate asked for."""

from pathlib import Path

from labctl.cluster import helm_values, lab_defaults, shared_state, submission, workflow, workflow_status
from labctl.cluster.cluster_site import Step
from labctl.cluster.gpu_meter import Meter
from labctl.core.errors import InputError
from labctl.core.progress import Progress
from labctl.files.atomic import write
from labctl.kube.client import owned_by
from labctl.kube.share import MOUNT
from labctl.models import lora
from labctl.spec.spec import Spec
from labctl.store import run_folders
from labctl.studies.size.recommendation import Option, confirmation_tag, sizing

# Each miss adds a replica, which may also make another GPU the cheapest.
_ROUNDS = 3
_LEAST_S, _LEAST_REQUESTS, _MOST_S = 60, 1000, 300


def confirm(step: Step, progress: Progress) -> None:
    spec, note = workflow.spec_of(step.workflow), None
    for number in range(1, _ROUNDS + 2):
        found = sizing(shared_state.runs_of(step.benchmark))
        if not (best := found.best):
            return
        if best.confirmed or note or number > _ROUNDS or not spec.rate:
            break
        try:
            note = _measure(step, spec, best, _child_name(step, number), progress)
        except InputError as error:
            note = str(error)
    assert best
    run = next(each for each in found.runs if each.id == best.run)
    fetched = shared_state.read(step.folder / f"m{spec.model.index(run.model)}.json", lora.Folders)
    text = helm_values.to_serve(
        step.cluster.lab, spec.narrowed(best.model, best.gpu), fetched, run.engine_settings, best.replicas or 1
    )
    with run_folders.RunFolder(Path(MOUNT), run) as folder:
        if text:
            write(folder.path / "values.yaml", text)
        if spec.rate and not best.confirmed:
            run.notes.append(f"Not confirmed: {note or f'{_ROUNDS} smaller set-ups missed the SLO'}.")
            folder.save()


def _child_name(step: Step, number: int) -> str:
    return f"{step.benchmark}-confirm-{number}"


def _measure(step: Step, spec: Spec, option: Option, name: str, progress: Progress) -> str | None:
    """As a workflow of its own, since the GPUs that it takes are known only now. Returns why it gave no verdict."""
    cluster, lab = step.cluster, step.cluster.lab
    duration_s = min(max(_LEAST_S, _LEAST_REQUESTS / spec.rate[0]), spec.time_limit or _MOST_S)
    own: dict[str, object] = {
        "study": "confirm",
        "replicas": option.replicas,
        "duration": duration_s,
        "seed": None,
        "deadline": None,
    }
    own["tag"] = [*spec.tag, confirmation_tag(str(option.run))]
    if spec.engine == "triton" and option.replicas != 1:
        return "Triton runs here only as one replica"
    if spec.budget:
        benchmarks = [step.benchmark, *(_child_name(step, number) for number in range(1, _ROUNDS + 1))]
        holds = [hold for each in benchmarks for hold in Meter(cluster.kube, each).holds()]
        own["budget"] = left = spec.budget - shared_state.cost(holds, lab.scale_down_s)
        if left <= 0:
            return "the budget is used up"
    if not cluster.kube.get("Workflow", name):  # An earlier attempt at this step may have made it.
        holds_mutex = "synchronization" in step.workflow["spec"]
        child = lab_defaults.resolved(spec.narrowed(option.model, option.gpu).model_copy(update=own), lab)
        rendered = workflow.workflow(child, lab, name, under_mutex=holds_mutex)
        rendered["metadata"]["ownerReferences"] = owned_by(step.workflow)
        cluster.kube.create(rendered)
    progress.say(f"Confirming {option.replicas} × {option.gpu} at {spec.rate[0]:g} requests/s")
    try:
        ended = submission.follow_child(cluster, name, lambda states: None)
    finally:
        for pointer in shared_state.folder_of(name).glob("[!.]*.run"):
            shared_state.write(step.folder / f"{name}.run", shared_state.read(pointer, str))
    return next((reason.splitlines()[0] for reason in workflow_status.reasons(ended)), None)
