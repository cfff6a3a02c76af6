"""`labctl up`: check, show the plan, ask, and run the stages."""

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
from labctl.lab.cluster import RESULTS_ARE_HOME, Cluster, Say, private_folder
from labctl.lab.config import Lab
from labctl.provision import cloud
from labctl.provision.stages import STAGES
from labctl.system import processes, programs

# Shown the plan's lines, it returns only if the user agrees.
Confirm = Callable[[Sequence[str]], None]

_CHARTS = ("monitoring", "gpu-operator", "argo", "vllm")
_NEEDED_RIGHTS = {
    "namespaces": "",
    "customresourcedefinitions": "apiextensions.k8s.io",
    "clusterroles": "rbac.authorization.k8s.io",
}


def chosen(lab: Lab, asked: Sequence[str]) -> list[str]:
    names = ["terraform", *STAGES]
    if unknown := [name for name in asked if name not in names]:
        raise InputError(f"--stage {unknown[0]}: the stages are {', '.join(names)}{suggestion(unknown[0], names)}")
    return [name for name in names if (name in asked or not asked) and (lab.in_cloud or name != "terraform")]


def outline(lab: Lab, stages: Sequence[str], cluster: Cluster | None = None) -> list[str]:
    """The plan, as far as it can be told without Terraform, and without the cluster if there is none."""
    lines = [f"Lab {lab.name} " + (f"at {lab.provider}, {lab.region}" if lab.in_cloud else f"in context {lab.context}")]
    for name in stages:
        summary = STAGES[name].summary if name in STAGES else "the network, the cluster, its pools and the share"
        if name in _CHARTS:
            summary += f" ({pinned(name)['version']})"
        if cluster and name in STAGES and (reason := STAGES[name].why_not(cluster)):
            summary = f"left out: {reason}"
        lines.append(f"  {name:<13}{summary}")
    for name, gpu in lab.gpus.items():
        price = f" at {gpu.price:g} an hour each" if gpu.price else ""
        lines.append(f"GPU {name}: up to {gpu.max_count}{price}" + ", none while idle" * lab.in_cloud)
    return lines


def dry_run(lab: Lab, stages: Sequence[str]) -> list[str]:
    lines = outline(lab, stages)
    if "terraform" in stages:
        lines += ["Terraform's variables:", *(f"  {k} = {json.dumps(v)}" for k, v in cloud.variables(lab).items())]
    return lines


@contextlib.contextmanager
def locked(lab_file: Path) -> Iterator[Path]:
    """The lab's private folder, for one `up` or `down` at a time."""
    folder = private_folder(lab_file)
    try:
        folder.parent.mkdir(mode=0o700, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        (folder.parent / ".gitignore").write_text("*\n")
        (lock := filelock.FileLock(folder / "lock")).acquire(blocking=False)
    except filelock.Timeout:
        raise LabError(f"another `labctl up` or `down` is at work on {lab_file}") from None
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from error
    try:
        yield folder
    finally:
        lock.release()


def up(lab: Lab, lab_file: Path, stages: Sequence[str], confirm: Confirm, say: Say) -> None:
    with locked(lab_file) as folder:
        cloud.refuse_other_providers(lab, folder)
        provider = cloud.Cloud(lab, folder, say) if lab.in_cloud else None
        cluster = None if "terraform" in stages else _checked(Cluster.of(lab, lab_file, say), stages)
        _fetch_tools(lab, stages, cluster, say)
        lines = outline(lab, stages, cluster)
        if provider and "terraform" in stages:
            changes = provider.plan()
            lines += ["Terraform will:" if changes else "Terraform has nothing to change."]
            lines += [f"  {change.action:<8}{change.address}" for change in changes]
        confirm(lines)

        (folder / RESULTS_ARE_HOME).unlink(missing_ok=True)
        if provider and "terraform" in stages:
            provider.apply()
        cluster = cluster or Cluster.of(lab, lab_file, say)
        run_stages(with_share_of(provider, cluster), [name for name in stages if name in STAGES])


def with_share_of(provider: cloud.Cloud | None, cluster: Cluster) -> Cluster:
    if not provider:
        return cluster
    storage = cluster.lab.storage.model_copy(update={"nfs": provider.nfs_address()})
    return dataclasses.replace(cluster, lab=cluster.lab.model_copy(update={"storage": storage}))


def _checked(cluster: Cluster, stages: Sequence[str]) -> Cluster:
    lab, kube = cluster.lab, cluster.kube
    for resource, group in _NEEDED_RIGHTS.items():
        asked = {"resourceAttributes": {"verb": "create", "group": group, "resource": resource}}
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview", "spec": asked}
        if not kube.create(review)["status"]["allowed"]:
            raise InputError(f"the user of context {kube.context} may not create {resource}, which `up` needs")
    for kind, name in (("StorageClass", lab.storage.storage_class), ("RuntimeClass", lab.runtime_class)):
        known = [each["metadata"]["name"] for each in kube.find(kind)]
        if name and name not in known and not (kind == "RuntimeClass" and lab.operator_mode != "none"):
            raise InputError(f"the cluster has no {kind} {name}; it has {', '.join(known) or 'none'}")
    if stages and "base" not in stages and not kube.get("ConfigMap", "labctl-lab"):
        raise InputError("the lab's first stages have not run; run `labctl up --stage base,storage,labctl`")
    return cluster


def _fetch_tools(lab: Lab, stages: Sequence[str], cluster: Cluster | None, say: Say) -> None:
    """A program or a chart that cannot be had must show before a cluster is paid for."""
    if not set(stages) & set(STAGES):
        return
    programs.find("kubectl", say)
    helm = Helm(say)
    for name in _CHARTS:
        if name in stages and not (cluster and STAGES[name].why_not(cluster)):
            helm.fetch(name, lab.mirrors.charts)


def run_stages(cluster: Cluster, names: Sequence[str]) -> None:
    """Each starts as soon as those before it are done. One that fails holds up only those that need it."""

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
        cost = " The cluster costs money until `labctl down`." * cluster.lab.in_cloud
        raise LabError("\n".join([*errors, f"Mend that and run `labctl up` again.{cost}"]))
