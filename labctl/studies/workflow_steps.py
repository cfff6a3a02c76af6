"""The steps of a benchmark's workflow. They run its study, one branch at a time."""

import contextlib
import dataclasses
import os
import queue
import tempfile
import threading
import time
from pathlib import Path

from labctl.cluster import engine_checks, shared_state, workflow, workflow_status
from labctl.cluster.cluster_site import ClusterSite, Step
from labctl.core.errors import InputError, LabError
from labctl.core.formatting import figure
from labctl.core.notation import short_name
from labctl.core.progress import Progress
from labctl.core.results import Point, Run
from labctl.files.atomic import write
from labctl.kube.client import ApiError, labels_of, name_of
from labctl.kube.share import MOUNT
from labctl.lab.cluster import Cluster, Say
from labctl.lab.config import BENCHMARK_LABEL
from labctl.measure import experiment, external_tools
from labctl.models import hub, lora
from labctl.serving.server import Site
from labctl.sites.url import UrlSite
from labctl.spec.spec import Spec
from labctl.store import run_folders
from labctl.studies import findings, local
from labctl.studies.batch import answering
from labctl.studies.serve import keep_running
from labctl.studies.size.recommendation import sizing
from labctl.workload import inputs
from labctl.workload.tokenizer import FILES as TOKENIZER_FILES

_PROGRESS_EVERY_S = 2


def this_step(say: Say) -> Step:
    cluster = Cluster.around_this_pod(say)
    pod = cluster.kube.get("Pod", os.environ["POD_NAME"])
    if not pod or not (found := cluster.kube.get("Workflow", labels_of(pod)[BENCHMARK_LABEL])):
        raise LabError("the workflow has been deleted")
    return Step(cluster, pod, found)


class PodProgress(Progress):
    """Into the pod's log, and onto the pod for the command that follows the workflow."""

    def __init__(self, step: Step) -> None:
        self._step, self._log, self._shown_s = step, step.cluster.say, 0.0
        self._news: queue.SimpleQueue[str] = queue.SimpleQueue()
        step.cluster.say = self.say
        threading.Thread(target=self._publish, daemon=True).start()

    def say(self, message: str) -> None:
        self._log(message)
        self._news.put(message)

    def advance(self, label: str, share: float, finished: int, failed: int, in_flight: int) -> None:
        if time.monotonic() - self._shown_s > _PROGRESS_EVERY_S:
            self._shown_s = time.monotonic()
            self._news.put(f"{label}, {share:.0%}" + (f", {failed} failed" if failed else ""))

    def _publish(self) -> None:
        while True:
            change = {"metadata": {"annotations": {workflow_status.PROGRESS: self._news.get()[:300]}}}
            with contextlib.suppress(ApiError):
                self._step.cluster.kube.patch("Pod", name_of(self._step.pod), change)


def fetch(step: Step, model: int) -> None:
    """All that can fail or take long without a GPU."""
    progress, spec = PodProgress(step), workflow.spec_of(step.workflow)
    if spec.prompts_configmap:
        _copy_prompts(step, spec.prompts_configmap)
    if spec.gpu:
        progress.say(f"Fetching {spec.model[model]}")

        def find(name: str) -> hub.Source:
            return hub.find(spec.copies.get(name, name))

        found = lora.resolve(spec.model[model], spec.adapter, find)
        tokenizer = find(spec.tokenizer).fetch(TOKENIZER_FILES) if spec.tokenizer else None
        shared_state.write(step.folder / f"m{model}.json", folders := found.folders(tokenizer))
    narrowed, site = _site(step, workflow.Branch(model, spec.site))
    plan = None if spec.study in ("batch", "serve") else _plan(narrowed, site, progress)
    if spec.gpu:
        tokens = plan.request_tokens if plan else engine_checks.fewest_tokens(spec)
        checks = engine_checks.Checks(spec, step.cluster.lab, tokens, hub.config_in(Path(folders.base)))
        if len(misfits := checks.misfits(spec.model[model])) == len(spec.gpu):
            raise InputError("\n".join(f"{spec.model[model]} on {gpu}: {reason}" for gpu, reason in misfits.items()))
        found.fetch_weights()


def _copy_prompts(step: Step, configmap: str) -> None:
    name, _, key = configmap.partition("/")
    if not (found := step.cluster.kube.get("ConfigMap", name)):
        raise InputError(f"namespace {step.cluster.kube.namespace} has no ConfigMap {name}")
    data = found.get("data", {})
    if (key := key or (next(iter(data)) if len(data) == 1 else "")) not in data:
        raise InputError(f"name one of the ConfigMap's keys, as {name}/KEY; it has {', '.join(data) or 'none'}")
    write(step.folder / "prompts" / key, data[key])


def _site(step: Step, branch: workflow.Branch) -> tuple[Spec, Site]:
    """With the spec of this branch alone."""
    whole = workflow.spec_of(step.workflow)
    own: dict[str, object] = {}
    if whole.prompts_configmap:
        own |= {"prompts": next((step.folder / "prompts").glob("[!.]*")), "prompts_configmap": None}
    own["tokenizer"] = whole.tokenizer and whole.copies.get(whole.tokenizer, whole.tokenizer)
    spec: Spec = whole.narrowed(whole.model[branch.model], branch.gpu).model_copy(update=own)
    site: Site
    if spec.url:
        os.environ.update(step.cluster.secret(step.benchmark))  # The variables that the user's headers name.
        site = UrlSite(spec, spec.model[0])
    else:
        site = ClusterSite(step, spec, branch, shared_state.read(step.folder / f"m{branch.model}.json", lora.Folders))
    return spec, site


def _plan(spec: Spec, site: Site, progress: Progress) -> experiment.Plan:
    files = inputs.read_files(spec, spec.seed or 0)
    external_tools.check(spec, files)
    return experiment.plan(spec, site, files, spec.seed or 0, progress)


def measure(step: Step, branch: workflow.Branch) -> experiment.Outcome | None:
    """None for a branch that has no run: a batch's, a server's, or a part that helps another."""
    (spec, site), progress = _site(step, branch), PodProgress(step)
    if spec.study == "serve":
        # It ends itself a little early, so that the workflow succeeds.
        keep_running.serve(
            site,
            step.left_s - 10,
            lambda server: progress.say(f"{workflow_status.SERVING}{server.endpoint.origin}{server.endpoint.path}"),
        )
        return None
    if spec.study == "batch":
        folder = answering.folder_of(spec, site.model, site.fingerprint)
        shared_state.write(step.folder / f"{branch.key}.answers", str(folder.relative_to(MOUNT)))
        answering.answer(spec, site, folder, progress, branch.part)
        return None
    # Loading these from the share takes seconds, which must not fall while the GPU is held.
    import scipy.special  # noqa: F401

    import labctl.store.record_files  # noqa: F401

    plan = dataclasses.replace(_plan(spec, site, progress), gpu_seconds=lambda: step.meter.gpu_seconds(branch.run_key))
    pointer = step.folder / f"{branch.run_key}.run"
    if branch.part:
        from labctl.studies.tune import trials

        with (
            tempfile.TemporaryDirectory() as store,
            run_folders.RunFolder(Path(store), experiment.new_run(plan)) as own,
        ):
            trials.assist(
                experiment.Work(plan, own, progress),
                lambda: pointer.exists() and bool(shared_state.run_at(pointer).tuning),
            )
        return None
    run = experiment.resumed(shared_state.run_at(pointer)) if pointer.exists() else experiment.new_run(plan)
    run.benchmark = step.benchmark

    def point_to_it() -> None:
        shared_state.write(pointer, str(Path(run.path).relative_to(MOUNT)))

    return experiment.carry_out(local.study_of(plan.spec), plan, run, progress, point_to_it)


def report(step: Step) -> str:
    step.remove_leftovers()
    _complete_gpu_seconds(step)
    found = shared_state.runs_of(step.benchmark)
    lines = findings.of_sizing(sizing(found)).lines[:1] if any(run.study == "size" for run in found) else []
    text = "\n".join([*lines, *filter(None, map(figures, found))])[:20_000]
    step.cluster.kube.patch("Workflow", step.benchmark, {"metadata": {"annotations": {workflow_status.FIGURES: text}}})
    return text


def _complete_gpu_seconds(step: Step) -> None:
    """Adds what a run's own pod could not store: it was killed, or other parts of its search ended after it."""
    for pointer in step.folder.glob("[!.]*.run"):
        run, spent = shared_state.run_at(pointer), step.meter.gpu_seconds(pointer.stem)
        if spent and spent != run.gpu_seconds and run.status != "running":
            run.gpu_seconds = spent
            try:
                with run_folders.RunFolder(Path(MOUNT), run) as folder:
                    folder.save()
            except (InputError, OSError) as error:
                step.cluster.say(f"Could not store the GPU time of run {run.id}: {error}")


def figures(run: Run) -> str:
    """A line for each point, the busiest valid one first."""
    where = f"{short_name(run.model)} on {run.gpu}"
    if run.study == "size":
        return f"{where}: {figure(run.capacity.per_s)} requests/s within the SLO" if run.capacity else ""
    if run.tuning:
        return f"{where}: {findings.of_tuning(run).lines[0]}"

    def line(point: Point) -> str:
        parts = [
            point.output_tokens_per_s and f"{point.output_tokens_per_s:.0f} tok/s",
            point.ttft_ms.p50 and f"TTFT p50 {point.ttft_ms.p50:.0f} ms",
            point.tpot_ms.p50 and f"TPOT p50 {point.tpot_ms.p50:.1f} ms",
            point.cost_per_mtok and f"{point.cost_per_mtok:.3g} a Mtok",
            point.failed and f"{point.failed} failed",
            point.saturated and "saturated",
            point.slo_met is False and "misses SLO",
        ]
        said = ", ".join(part for part in parts if isinstance(part, str)) if point.valid else "not valid"
        return f"{where}, {point.load}: {said}"

    return "\n".join(map(line, sorted(run.points, key=lambda p: (not p.valid, -(p.output_tokens_per_s or 0)))))
