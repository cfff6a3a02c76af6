"""The steps of a study's workflow. Each runs in a pod of its own."""

import contextlib
import os
import queue
import threading
import time
from pathlib import Path

from labctl.cluster import engine_checks, lab_defaults, shared_state, workflow_status
from labctl.cluster.cluster_site import ClusterSite
from labctl.cluster.current_step import Step
from labctl.cluster.workflow import Branch
from labctl.core.errors import InputError, LabError
from labctl.core.notation import short_name
from labctl.core.progress import Progress
from labctl.core.results import Run
from labctl.files.atomic import write
from labctl.kube.client import ApiError, labels_of
from labctl.kube.labels import BENCHMARK_LABEL
from labctl.kube.share import MOUNT
from labctl.lab.cluster import Cluster, Say
from labctl.measure.experiment import Experiment
from labctl.metrics import caveats
from labctl.models import hub, lora
from labctl.models.hub import TOKENIZER_FILES
from labctl.serving.server import Site
from labctl.sites.url import UrlSite
from labctl.spec.load import WorkloadOptions
from labctl.spec.target import EndpointOptions
from labctl.spec.variants import Variant, check_each, variants_of
from labctl.store import run_folders
from labctl.studies.study_table import spec_of, spec_of_workflow
from labctl.studies.study_types import LoadStudy, Study

_PROGRESS_EVERY_S = 2


def this_step(say: Say) -> Step:
    cluster = Cluster.from_pod(say)
    pod = cluster.kube.get("Pod", os.environ["POD_NAME"])
    if not pod or not (workflow := cluster.kube.get("Workflow", labels_of(pod)[BENCHMARK_LABEL])):
        raise LabError("the workflow has been deleted")
    return Step(cluster, pod, workflow)


class PodProgress(Progress):
    """Writes to the pod's log, and to its annotations for the command that follows the workflow."""

    def __init__(self, step: Step) -> None:
        self._step, self._log, self._shown_s = step, step.cluster.say, 0.0
        self._updates: queue.SimpleQueue[tuple[str, str]] = queue.SimpleQueue()
        step.cluster.say = self.say
        threading.Thread(target=self._publish, daemon=True).start()

    def say(self, message: str) -> None:
        self._log(message)
        self._updates.put((message, ""))

    def advance(self, label: str, share: float, finished: int, failed: int, in_flight: int) -> None:
        if time.monotonic() - self._shown_s > _PROGRESS_EVERY_S:
            self._shown_s = time.monotonic()
            self._updates.put((label, f"{share:.0%}" + (f", {failed} failed" if failed else "")))

    def _publish(self) -> None:
        while True:
            activity, detail = self._updates.get()
            annotations = {workflow_status.ACTIVITY: activity[:300], workflow_status.ACTIVITY_DETAIL: detail}
            with contextlib.suppress(ApiError):
                workflow_status.annotate(self._step.cluster.kube, self._step.pod, annotations)


def fetch(step: Step, model: int) -> None:
    """Does all that can fail or take long without a GPU."""
    progress, spec = PodProgress(step), spec_of_workflow(step.workflow)
    if isinstance(spec, WorkloadOptions) and spec.prompts_configmap:
        _copy_prompts(step, spec.prompts_configmap)
    if spec.gpu:
        progress.say(f"Fetching {spec.model[model]}")

        def find(name: str) -> hub.ModelFiles:
            return hub.find(spec.copies.get(name, name))

        source = lora.resolve(spec.model[model], spec.adapter, find)
        tokenizer = find(spec.tokenizer).fetch(TOKENIZER_FILES) if spec.tokenizer else None
        shared_state.write(step.folder / f"m{model}.json", folders := source.folders(tokenizer))
    # What is checked here does not depend on the GPU, except the fit, which is checked for all of them at once.
    sites = spec.sites[:1] if spec.gpu else spec.sites
    variants = [each for each in variants_of(spec) if each.model == spec.model[model] and each.spec.site in sites]

    def check(variant: Variant[Study]) -> None:
        narrowed, site = _spec_and_site(step, Branch(model, variant.spec.site, combination=variant.combination))
        tokens = narrowed.request_tokens(site, progress)
        if spec.gpu:
            config, stored_bytes = hub.config_in(Path(folders.base)), hub.stored_bytes(folders.base)
            on_all = variant.spec.changed(gpu=spec.gpu, price=spec.price)
            checks = engine_checks.StartChecks(on_all, step.cluster.lab, tokens, config, stored_bytes)
            if len(misfits := checks.unusable_gpus(variant.model)) == len(spec.gpu):
                raise InputError("\n".join(f"{variant.model} on {gpu}: {reason}" for gpu, reason in misfits.items()))

    check_each(variants, check)  # If only some variants fail, their own steps report it.
    if spec.gpu:
        source.fetch_weights()


def measure(step: Step, branch: Branch) -> Experiment | None:
    spec, site = _spec_and_site(step, branch)
    if spec.variant:  # A Benchmark resource's workflow has a branch even for a variant that the lab cannot run.
        lab_defaults.check_limits(spec, step.cluster.lab)
    if isinstance(spec, LoadStudy):
        # Loading these from the share takes seconds, which must not happen while the GPU is held.
        import scipy.optimize  # noqa: F401

        from labctl.store import record_files  # noqa: F401
    return spec.run_branch(step, branch, site, PodProgress(step))


def report(step: Step) -> str:
    """Removes any engine that is left, and returns the figures of all the runs."""
    step.remove_leftovers()
    _complete_gpu_seconds(step)
    runs = shared_state.runs_of(step.benchmark)
    conclusion = spec_of_workflow(step.workflow).conclude(runs)
    if summaries := [each.summary for each in conclusion.parts or [conclusion] if each.summary]:
        lines = [each.lines[0] for each in summaries] + [line for run in runs for line in figures(run)]
        lines += [line for each in summaries for line in each.lines[1:]]
    else:
        warnings = caveats.lines({_label(run): caveats.of_run(run, run.points) for run in runs})
        lines = [*(line for run in runs for line in figures(run)), *warnings]
    text = "\n".join(lines)[:20_000]
    workflow_status.annotate(step.cluster.kube, step.workflow, {workflow_status.FIGURES: text})
    return text


def figures(run: Run) -> list[str]:
    return spec_of(run).figures(run, _label(run))


def _label(run: Run) -> str:
    return f"{short_name(run.model)} on {run.gpu} {run.place_in_matrix}".rstrip()


def _copy_prompts(step: Step, configmap: str) -> None:
    name, _, key = configmap.partition("/")
    if not (resource := step.cluster.kube.get("ConfigMap", name)):
        raise InputError(f"namespace {step.cluster.kube.namespace} has no ConfigMap {name}")
    data = resource.get("data", {})
    if (key := key or (next(iter(data)) if len(data) == 1 else "")) not in data:
        raise InputError(f"name one of the ConfigMap's keys, as {name}/KEY; it has {', '.join(data) or 'none'}")
    write(step.folder / "prompts" / key, data[key])


def _spec_and_site(step: Step, branch: Branch) -> tuple[Study, Site]:
    """The spec is narrowed to this branch."""
    spec = spec_of_workflow(step.workflow)
    tokenizer = spec.tokenizer and spec.copies.get(spec.tokenizer, spec.tokenizer)
    spec = branch.variant(spec).spec.changed(tokenizer=tokenizer)
    if isinstance(spec, WorkloadOptions) and spec.prompts_configmap:
        spec = spec.changed(prompts=next((step.folder / "prompts").glob("[!.]*")), prompts_configmap=None)
    if isinstance(spec, EndpointOptions) and spec.url:
        os.environ.update(step.cluster.secret(step.benchmark))  # The variables that the user's headers name.
        return spec, UrlSite(spec, spec.model[0])
    return spec, ClusterSite(
        step, spec, branch, shared_state.read(step.folder / f"m{branch.model}.json", lora.ModelFolders)
    )


def _complete_gpu_seconds(step: Step) -> None:
    """Adds what a run's own pod could not store: it was killed, or other workers of its search ended after it."""
    for pointer in step.folder.glob("[!.]*.run"):
        run, spent = shared_state.run_at(pointer), step.meter.gpu_seconds(pointer.stem)
        if spent and spent != run.gpu_seconds and run.status != "running":
            run.gpu_seconds = spent
            try:
                with run_folders.RunFolder(Path(MOUNT), run) as folder:
                    folder.save()
            except (InputError, OSError) as error:
                step.cluster.say(f"Could not store the GPU time of run {run.id}: {error}")
