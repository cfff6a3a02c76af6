"""Runs a batch on the cluster, as a workflow whose models and shards run in parallel."""

from typing import Any

from labctl.cluster import submission, workflow, workflow_status, workflow_watch
from labctl.kube.client import Object, name_of
from labctl.lab.cluster import Cluster
from labctl.lab.config import Lab
from labctl.store import run_folders
from labctl.studies.batch.batch_job import BatchJob


def submit(job: BatchJob, cluster: Cluster, lab: Lab) -> str:
    """Returns the workflow's name. If a workflow is already running the same batch, no second one is started."""
    job.begin()
    plan = job.spec.plan_workflow(lab, cluster.say)
    for misfit in plan.misfits:
        job.errors.setdefault(misfit.model, misfit.reason)
    wanted = _without_deadline(workflow.fields_of_spec(plan.spec))
    for each in workflow_status.find(cluster.kube):
        is_running = not (workflow_status.has_ended(each) or each["spec"].get("shutdown"))
        if is_running and _without_deadline(workflow.spec_fields(each)) == wanted:
            return name_of(each)
    return submission.submit(cluster, plan)


def collect(job: BatchJob, cluster: Cluster, name: str, ended: Object | None) -> None:
    """Downloads the answers, and notes why a model has not answered every row."""
    store, failures = run_folders.root(job.spec.results), workflow_status.failures(ended)
    folders = workflow_watch.download(cluster, name, store, "answers")
    spec = job.spec.restore(workflow.spec_fields(ended)) if ended else job.spec
    for number, model in enumerate(job.spec.model):
        branches = [each for each in workflow.branches(spec) if each.model == number]
        if paths := [path for key, path in folders.items() if workflow.Branch.model_of(key) == number]:
            job.folders[model] = store / paths[0]
        tasks = [task for each in branches for task in (each.fetch_task, each.task(spec))]
        if reasons := [failures[task] for task in (*tasks, None) if task in failures]:
            job.errors[model] = reasons[0]


def _without_deadline(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"deadline": None}
