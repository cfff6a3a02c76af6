"""A batch as a workflow: its models and their shards side by side."""

import math
import re

from labctl.cluster import lab_defaults, submission, workflow, workflow_status
from labctl.kube.client import Object, name_of
from labctl.lab.cluster import Cluster
from labctl.lab.config import Gpu, Lab
from labctl.spec.spec import MAX_SECONDS
from labctl.store import run_folders
from labctl.studies.batch.running import Batch

# Fewer rows than this are answered before another engine would have started.
_ROWS_A_SHARD = 5000
# The default deadline takes an engine to be this slow.
_TOKENS_PER_S = 100


def prepare(batch: Batch, lab: Lab) -> submission.Prepared:
    spec = batch.spec
    prepared = submission.prepare(spec, lab)
    shards = spec.parallel or 1
    if spec.gpu and not spec.parallel:
        room = lab.gpus.get(prepared.spec.site, Gpu()).max_count // workflow.gpus_of_an_engine(spec) // len(spec.model)
        shards = max(1, min(room, lab_defaults.USUAL_WORKERS, batch.sheet.count // _ROWS_A_SHARD))
    answering_s = len(spec.model) * batch.sheet.count * spec.max_tokens / _TOKENS_PER_S
    deadline_s = spec.deadline or min(math.ceil((prepared.spec.deadline or 0) + answering_s), MAX_SECONDS)
    return submission.Prepared(
        prepared.spec.model_copy(update={"parallel": shards, "deadline": deadline_s}), prepared.uploads
    )


def begin(batch: Batch, cluster: Cluster, lab: Lab) -> str:
    """The workflow's name. One that is at this very batch already is joined, not doubled."""
    batch.begin()
    prepared = prepare(batch, lab)
    wanted = prepared.spec.as_file() | {"deadline": None}
    for found in workflow_status.find(cluster.kube):
        going = not (workflow_status.is_over(found) or found["spec"].get("shutdown"))
        if (
            going
            and name_of(found).startswith("batch-")
            and workflow.spec_of(found).as_file() | {"deadline": None} == wanted
        ):
            return name_of(found)
    branches, misfits = submission.fitting(batch.spec, prepared, lab, cluster.say)
    for share in batch.shares:
        share.error = next((reason for model, _, reason in misfits if model == share.model), None)
    return submission.submit(cluster, prepared, branches)


def collect(batch: Batch, cluster: Cluster, name: str, ended: Object | None) -> None:
    """Brings the answers home."""
    store = run_folders.root(batch.spec.results)
    folders = submission.bring_home(cluster, name, store, "answers")
    reasons = workflow_status.reasons(ended)
    for number, share in enumerate(batch.shares):
        share.folder = next((str(store / path) for key, path in folders.items() if key.startswith(f"{number}.")), None)
        own = [each.partition(": ")[2] for each in reasons if each.startswith((f"m{number}-", f"fetch-m{number}:"))]
        shared = [each for each in reasons if not re.match(r"(fetch-)?m\d+[-:]", each)]
        share.error = next(iter([*own, *shared]), share.error)
