"""Creates a Workflow for each Benchmark, and copies the Workflow's state into the Benchmark's status."""

from labctl.cluster import workflow, workflow_status
from labctl.core import gpus
from labctl.core.errors import InputError
from labctl.core.notation import flag
from labctl.files.atomic import digest
from labctl.kube.client import ApiError, Object, annotations_of, is_terminating, name_of, owned_by
from labctl.kube.share import MOUNT
from labctl.lab.cluster import Cluster, installed_lab
from labctl.studies.study_table import parse_resource


def reconcile(cluster: Cluster, benchmark: Object) -> None:
    """Idempotent. A changed spec stops the old workflow and starts a new one."""
    if is_terminating(benchmark):
        return
    kube, old = cluster.kube, benchmark.get("status", {})
    generation = benchmark["metadata"]["generation"]
    status: Object = {"observedGeneration": generation}
    if old.get("observedGeneration") != generation:
        if old.get("workflow"):
            workflow_status.stop(kube, old["workflow"], "its Benchmark was changed")
        status |= dict.fromkeys(("workflow", "message", "headline", "figures")) | _start(cluster, benchmark)
    elif old["phase"] in ("Pending", "Running"):
        status |= _status_of(kube.get("Workflow", old["workflow"]))
    if any(old.get(key) != value for key, value in status.items()):
        kube.patch("Benchmark", name_of(benchmark), {"status": status}, "status")


def _start(cluster: Cluster, benchmark: Object) -> Object:
    metadata = benchmark["metadata"]
    suffix = digest(metadata["uid"], str(metadata["generation"]))[:6]
    name = f"{gpus.slug(name_of(benchmark))[:30].strip('-')}-{suffix}"
    try:
        submit(cluster, benchmark["spec"], name, benchmark)
    except InputError as error:
        return {"phase": "Invalid", "message": str(error), "headline": str(error)[:100]}
    except ApiError as error:
        if error.status != 409:  # 409: the operator created it earlier, and died before it updated the status.
            raise
    return {"phase": "Pending", "workflow": name}


def submit(cluster: Cluster, fields: Object, name: str, owner: Object) -> None:
    """Submits a spec that was written inside the cluster. Its files must already be on the shared volume."""
    lab = installed_lab(cluster.kube)
    spec = parse_resource(fields)
    for field, path in spec.input_files.items():
        if not path.resolve().is_relative_to(MOUNT):
            raise InputError(f"{flag(field)} must be a file on the share, under {MOUNT}")
    rendered = workflow.render_workflow(spec.for_lab(lab), lab, name)
    rendered["metadata"]["ownerReferences"] = owned_by(owner)
    cluster.kube.create(rendered)


def _status_of(argo_workflow: Object | None) -> Object:
    if not argo_workflow:
        return {"phase": "Failed", "message": "its Workflow was deleted"}
    figures = annotations_of(argo_workflow).get(workflow_status.FIGURES, "")
    message, lines = "\n".join(workflow_status.reasons(argo_workflow))[:4000], figures.splitlines()
    more = f" (+{len(lines) - 1} more)" if len(lines) > 1 else ""
    headline = lines[0] + more if lines else message.partition("\n")[0][:100]
    return {
        "phase": workflow_status.phase(argo_workflow),
        "message": message or None,
        "headline": headline or None,
        "figures": figures or None,
    }
