"""A study on the cluster, from the user's side: submit, follow, and bring the results home."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from labctl.checkpoints.selectors import INFO
from labctl.cluster import lab_defaults, shared_state, workflow, workflow_status
from labctl.core.errors import InputError, LabError
from labctl.files.atomic import checksum, digest
from labctl.kube.client import ApiError, Object, annotations_of, name_of, owned_by
from labctl.kube.share import OWN
from labctl.lab import runtime
from labctl.lab.cluster import Cluster
from labctl.lab.config import BENCHMARK_LABEL, Lab
from labctl.lab.download import copy_home
from labctl.measure import external_tools
from labctl.models import hub, lora
from labctl.sites.url import variables_named
from labctl.spec.spec import Spec
from labctl.studies.estimate import estimator
from labctl.system import processes
from labctl.workload import inputs

# How many looks in a row may fail before the command gives up following.
_PATIENCE = 300
# What only going on with a training needs. It is often twice the size of the weights.
_TRAINING = re.compile(r"(optimizer|scheduler|scaler|rng_state).*\.(pt|pth|bin)")


@dataclass(frozen=True)
class Prepared:
    """A resolved spec whose paths are those on the share, and the files that must be put there."""

    spec: Spec
    uploads: dict[PurePosixPath, dict[str, Path]]
    # How the prompts file or the trace was understood.
    notes: tuple[str, ...] = ()


def prepare(spec: Spec, lab: Lab) -> Prepared:
    """Checks all that can be checked here. It needs no cluster and no network."""
    files = inputs.Files() if spec.study == "batch" else inputs.read_files(spec, seed=0)
    external_tools.check(spec, files)
    variables_named(spec)
    uploads: dict[PurePosixPath, dict[str, Path]] = {}

    def shared(path: Path) -> PurePosixPath:
        if not path.exists():
            raise InputError(f"there is no {path}")
        if path.is_file():
            folder = OWN / "inputs" / digest(path.name, str(checksum(path)))
            uploads[folder] = {path.name: path}
            return folder / path.name
        held = {
            f"{path.name}/{file.name}": file
            for file in sorted(path.glob("[!.]*"))
            if file.is_file() and not _TRAINING.fullmatch(file.name) and file.name != INFO
        }
        stamps = (f"{name} {file.stat().st_size} {file.stat().st_mtime_ns}" for name, file in held.items())
        uploads[folder := OWN / "inputs" / digest(*stamps)] = held
        return folder / path.name

    folders = [Path(name).expanduser() for name in (*(spec.model if spec.gpu else ()), spec.adapter) if name]
    sources = [hub.find(str(folder)) for folder in folders if folder.is_dir()]
    bases = [lora.base_of(each) for each in sources if lora.is_adapter(each) and not spec.adapter]
    names = filter(None, (*(spec.model if spec.gpu else ()), spec.adapter, spec.tokenizer, *bases))
    copies = {name: str(shared(path.resolve())) for name in names if (path := Path(name).expanduser()).is_dir()}
    # These go apart, so that annotating a checkpoint does not copy its weights again.
    annotations = {f"{name}/{INFO}": Path(name, INFO).expanduser() for name in copies}
    copies |= {name: str(shared(path)) for name, path in annotations.items() if path.is_file()}
    update: dict[str, object] = {f: Path(shared(path)) for f in workflow.FILE_FIELDS if (path := getattr(spec, f))}
    update["copies"] = copies
    if files.trace and files.trace.offsets_s and not spec.deadline:
        update["deadline"] = lab_defaults.default_deadline_s(spec, files.trace.offsets_s[-1])
    notes = tuple(filter(None, (files.trace_timing, *files.notes)))
    return Prepared(lab_defaults.resolved(spec.model_copy(update=update), lab), uploads, notes)


def fitting(
    given: Spec, prepared: Prepared, lab: Lab, say: Callable[[str], None], dry_run: bool = False
) -> tuple[list[workflow.Branch], list[tuple[str, str, str]]]:
    """The branches that are worth a node, and the model, the GPU and the reason of each that is not."""
    for note in prepared.notes:
        say(note)
    spec, models = prepared.spec, list(dict.fromkeys(given.model))
    found = estimator.misfits(spec.model_copy(update={"model": models}), lab, say, dry_run) if spec.gpu else {}
    misfits = [(models[number], gpu, reason) for (number, gpu), reason in found.items()]
    lines = [f"{model} on {gpu}: {reason}" for model, gpu, reason in misfits]
    if not (branches := [each for each in workflow.branches(spec) if (each.model, each.gpu) not in found]):
        raise InputError(
            "\n".join([*lines, "Try --set tensor_parallel_size or quantization; `labctl estimate` shows what fits."])
        )
    for line in lines:
        say(f"Skipping {line}")
    return branches, misfits


def submit(cluster: Cluster, prepared: Prepared, only: Collection[workflow.Branch], after: Object | None = None) -> str:
    """Returns the benchmark's name. `after` is the workflow whose failed branches these are."""
    kube, name = cluster.kube, workflow.new_name(prepared.spec.study)
    if not kube.get("Deployment", "labctl-operator"):
        raise LabError("the lab is not whole; run `labctl up`")
    if missing := [gpu for gpu in prepared.spec.gpu if gpu not in cluster.lab.gpus]:
        raise InputError(f"the cluster does not know {missing[0]} yet; run `labctl up`")
    spec = lab_defaults.resolved(prepared.spec, cluster.lab)
    with cluster.share() as share:
        runtime.install(cluster, share)
        for folder, files in prepared.uploads.items():
            share.put(folder, files)
        if after and spec.study == "size":  # Its recommendation must also weigh the GPUs that were measured then.
            kept = [each for each in workflow.branches(spec) if each not in only]
            names = [name for each in kept for name in (f"{each.key}.run", f"m{each.model}.json")]
            script = 'mkdir -p "$2" && cd "$1" && to=$2 && shift 2 && for f; do [ ! -e "$f" ] || cp "$f" "$to"; done'
            share.shell(
                "carry over the runs",
                script,
                shared_state.folder_of(name_of(after)),
                shared_state.folder_of(name),
                *names,
            )
    if variables := variables_named(spec):
        cluster.store_secret(name, variables)
    created = kube.create(workflow.workflow(spec, cluster.lab, name, only))
    if variables:
        kube.patch("Secret", name, {"metadata": {"ownerReferences": owned_by(created)}})
    return name


def follow(cluster: Cluster, name: str, show: Callable[[dict[str, str]], bool | None]) -> Object | None:
    """The workflow once it is over, or `show` has seen enough of what each task is doing. None if it was deleted."""
    kube, failures = cluster.kube, 0
    while True:
        try:
            if not (found := kube.get("Workflow", name)) or workflow_status.is_over(found):
                return found
            if show(
                _states(found, kube.find("Pod", f"{BENCHMARK_LABEL}={name},workflows.argoproj.io/completed!=true"))
            ):
                return found
            failures = 0
        except ApiError as error:
            if not error.passing or (failures := failures + 1) > _PATIENCE:
                raise LabError(f"{error}. The benchmark goes on: `labctl jobs attach {name}`") from error
            show({"cluster": "out of reach; trying again"})
        processes.pause(1)


def is_over(cluster: Cluster, name: str) -> bool:
    return not (found := cluster.kube.get("Workflow", name)) or workflow_status.is_over(found)


def served(cluster: Cluster, name: str, show: Callable[[dict[str, str]], None]) -> tuple[str, str, str]:
    """Waits for the engine of `serve`. Returns its pod, its address in the cluster, and the path to post to."""
    urls: list[str] = []

    def look(states: dict[str, str]) -> bool:
        urls.extend(
            each.removeprefix(workflow_status.SERVING)
            for each in states.values()
            if each.startswith(workflow_status.SERVING)
        )
        show(states)
        return bool(urls)

    ended = follow(cluster, name, look)
    if not urls:
        raise LabError("\n".join(workflow_status.reasons(ended) or ["its deadline came before the engine was ready"]))
    url = urlsplit(urls[0])
    pods = cluster.kube.find("Pod", f"{BENCHMARK_LABEL}={name}", f"status.podIP={url.hostname},status.phase=Running")
    if not pods:
        raise LabError("the engine has ended")
    return name_of(pods[0]), f"{url.scheme}://{url.netloc}", url.path


def follow_child(cluster: Cluster, name: str, show: Callable[[dict[str, str]], None]) -> Object | None:
    """Of a step that has started a workflow, which must not outlive it."""
    try:
        return follow(cluster, name, show)
    except KeyboardInterrupt:
        workflow_status.stop(cluster.kube, name, "cancelled")
        raise


def _states(found: Object, pods: list[Object]) -> dict[str, str]:
    if not (tasks := workflow_status.tasks(found)):
        return {name_of(found): found.get("status", {}).get("message") or "waiting for Argo"}
    states = {
        name: "waiting for a GPU" if " lock" in task.message else task.phase.lower() for name, task in tasks.items()
    }
    for pod in pods:
        said = annotations_of(pod)
        task = workflow_status.task_of(said.get("workflows.argoproj.io/node-name", ""))
        if task in tasks and tasks[task].phase in ("Pending", "Running"):
            states[task] = said.get(workflow_status.PROGRESS) or (
                "starting" if pod["spec"].get("nodeName") else "waiting for a node"
            )
    return states


def bring_home(cluster: Cluster, name: str, store: Path, kind: str) -> dict[str, str]:
    """Copies the folders that the steps have pointed to as a `kind`. Returns their paths in the store, by branch."""
    with cluster.share() as share:
        script = 'cd "$1" 2>/dev/null || exit 0; for f in *."$2"; do [ ! -e "$f" ] || { echo "$f"; cat "$f"; }; done'
        lines = share.shell("list the results", script, shared_state.folder_of(name), kind).splitlines()
        paths = {pointer: str(json.loads(path)) for pointer, path in zip(lines[::2], lines[1::2], strict=True)}
        try:
            if paths:
                copy_home(share, store, sorted(set(paths.values())))
        except OSError as error:
            raise LabError(
                f"cannot write {store}: {error.strerror}; `labctl jobs attach {name}` tries again"
            ) from error
    return paths
