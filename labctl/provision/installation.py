"""`labctl up`: checks the lab, shows the plan, asks, and runs the stages."""

import contextlib
import dataclasses
import graphlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from pathlib import Path

import filelock

from labctl.core.errors import InputError, LabError, suggestion
from labctl.kube.helm import Helm, pinned
from labctl.lab.cluster import RESULTS_DOWNLOADED, Cluster, Say
from labctl.lab.config import Lab, private_folder
from labctl.lab.providers.interface import CloudLab, ProviderLab
from labctl.provision import cloud
from labctl.provision.stages import STAGES
from labctl.system import processes, programs

# Shows the lines of a plan, and returns only if the user agrees.
Confirm = Callable[[Sequence[str]], None]

_CHARTS = ("monitoring", "gpu-operator", "argo", "vllm")
_REQUIRED_PERMISSIONS = {
    "namespaces": "",
    "customresourcedefinitions": "apiextensions.k8s.io",
    "clusterroles": "rbac.authorization.k8s.io",
}


def select_stages(lab: Lab, asked: Sequence[str]) -> list[str]:
    names = ["terraform", *STAGES]
    if unknown := [name for name in asked if name not in names]:
        raise InputError(f"--stage {unknown[0]}: the stages are {', '.join(names)}{suggestion(unknown[0], names)}")
    available = names if isinstance(lab, CloudLab) else STAGES
    return [name for name in available if name in asked or not asked]


def outline(lab: ProviderLab, stages: Sequence[str], cluster: Cluster | None = None) -> list[str]:
    """The plan without Terraform's part. With a `cluster`, it also shows which stages will be skipped."""
    lines = [f"Lab {lab.name} {lab.location}"]
    for name in stages:
        summary = STAGES[name].summary if name in STAGES else "the network, the cluster, its pools and the share"
        if name in _CHARTS:
            summary += f" ({pinned(name)['version']})"
        if cluster and name in STAGES and (reason := STAGES[name].skip_reason(cluster)):
            summary = f"left out: {reason}"
        lines.append(f"  {name:<13}{summary}")
    when_idle = ", none while idle" if isinstance(lab, CloudLab) else ""
    for name, gpu in lab.gpus.items():
        price = f" at {gpu.price:g} an hour each" if gpu.price else ""
        lines.append(f"GPU {name}: up to {gpu.max_count}{price}{when_idle}")
    return lines


def dry_run(lab: ProviderLab, stages: Sequence[str]) -> list[str]:
    lines = outline(lab, stages)
    if isinstance(lab, CloudLab) and "terraform" in stages:
        lines += ["Terraform's variables:", *(f"  {k} = {json.dumps(v)}" for k, v in cloud.variables(lab).items())]
    return lines


@contextlib.contextmanager
def locked(lab_file: Path) -> Iterator[Path]:
    """Yields the lab's private folder, locked so that only one `up` or `down` runs at a time."""
    folder = private_folder(lab_file)
    try:
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        (folder.parent / ".gitignore").write_text("*\n")
        lock = filelock.FileLock(folder / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise LabError(f"another `labctl up` or `down` is running for {lab_file}; wait for it to finish") from None
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from error
    with lock:
        yield folder


def up(lab: ProviderLab, lab_file: Path, stages: Sequence[str], confirm: Confirm, say: Say) -> None:
    with locked(lab_file) as folder:
        cloud.refuse_other_providers(lab, folder)
        resources = cloud.CloudResources(lab, folder, say) if isinstance(lab, CloudLab) else None
        cluster = None if "terraform" in stages else Cluster.of(lab, lab_file, say)
        if cluster:
            _check_cluster(cluster, stages)
        _fetch_tools(lab, stages, cluster, say)
        lines = outline(lab, stages, cluster)
        if resources and "terraform" in stages:
            changes = resources.plan()
            lines += ["Terraform will:" if changes else "Terraform has nothing to change.", *map(str, changes)]
        confirm(lines)

        (folder / RESULTS_DOWNLOADED).unlink(missing_ok=True)
        if resources and "terraform" in stages:
            resources.apply()
        cluster = Cluster.of(resources.lab_with_share() if resources else lab, lab_file, say)
        run_stages(cluster, [name for name in stages if name in STAGES])


def _check_cluster(cluster: Cluster, stages: Sequence[str]) -> None:
    lab, kube = cluster.lab, cluster.kube
    for resource, group in _REQUIRED_PERMISSIONS.items():
        request = {"resourceAttributes": {"verb": "create", "group": group, "resource": resource}}
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": request}
        if not kube.create(review)["status"]["allowed"]:
            raise InputError(
                f"the user of context {kube.context} may not create {resource}, which `up` needs; "
                "ask the cluster's administrator for that permission"
            )
    for kind, name in (("StorageClass", lab.storage.storage_class), ("RuntimeClass", lab.runtime_class)):
        known = [each["metadata"]["name"] for each in kube.find(kind)]
        if name and name not in known and not (kind == "RuntimeClass" and lab.gpu_operator != "none"):
            raise InputError(f"the cluster has no {kind} {name}; it has {', '.join(known) or 'none'}")
    if stages and "base" not in stages and not kube.get("ConfigMap", "labctl-lab"):
        raise InputError("the lab's first stages have not run; run `labctl up --stage base,storage,labctl`")


def _fetch_tools(lab: Lab, stages: Sequence[str], cluster: Cluster | None, say: Say) -> None:
    """Downloads the programs and charts first, so that a failure shows before a cluster is paid for."""
    if not set(stages) & set(STAGES):
        return
    programs.find("kubectl", say)
    helm = Helm(say)
    for name in _CHARTS:
        if name in stages and not (cluster and STAGES[name].skip_reason(cluster)):
            helm.fetch(name, lab.mirrors.charts)


def run_stages(cluster: Cluster, names: Sequence[str]) -> None:
    """Starts each stage when those that it depends on are done. A failure blocks only the stages that depend on it."""

    def run(name: str) -> None:
        if name not in names:
            return
        began_s = time.monotonic()
        STAGES[name].run(dataclasses.replace(cluster, say=lambda message: cluster.say(f"{name}: {message}")))
        done.append(name)
        cluster.say(f"[{len(done)}/{len(names)}] {name} is ready ({time.monotonic() - began_s:.0f} s)")

    order = graphlib.TopologicalSorter({name: stage.after for name, stage in STAGES.items()})
    order.prepare()
    running: dict[Future[None], str] = {}
    done: list[str] = []
    errors = []
    with ThreadPoolExecutor(len(STAGES)) as pool:
        try:
            while running := running | {pool.submit(run, name): name for name in order.get_ready()}:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    name = running.pop(future)
                    try:
                        future.result()
                        order.done(name)
                    except LabError as error:
                        errors.append(f"stage {name}: {error}")
                        cluster.say(f"{name} failed")
        except BaseException:
            processes.interrupt()
            raise
    if errors:
        cost = " The cluster is billed until you run `labctl down`." if isinstance(cluster.lab, CloudLab) else ""
        raise LabError("\n".join([*errors, f"Fix the problem and run `labctl up` again.{cost}"]))
