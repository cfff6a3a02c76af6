"""An engine on one of the lab's GPUs, seen from the pod that measures it."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from labctl.cluster import engine_pods, releases, shared_state, workflow
from labctl.cluster.current_step import Step
from labctl.cluster.engine_checks import StartChecks
from labctl.cluster.engine_pods import PodWatch, endpoint_of_pod
from labctl.cluster.workflow import Branch
from labctl.core import gpus
from labctl.core.errors import CrashError, LabError
from labctl.core.notation import model_slug
from labctl.engines import engine_of
from labctl.engines.engine import Settings
from labctl.engines.release import Release
from labctl.files.atomic import digest
from labctl.kube import health
from labctl.kube.client import Object, labels_of, name_of, owned_by
from labctl.kube.labels import BENCHMARK_LABEL, GPU_LABEL, LAB_LABEL
from labctl.models import hub, lora
from labctl.models.architecture import context_of
from labctl.serving.server import Server
from labctl.sites import monitoring
from labctl.sites.url import endpoint_of, look_up
from labctl.spec.search_space import Dimension
from labctl.spec.target import EngineOptions
from labctl.workload.tokenizer import Tokenizer

_START_TIMEOUT_S = 3600
_PRODUCT_LABELS = ("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator", "k8s.amazonaws.com/accelerator")


@dataclass
class ClusterServer(Server):
    watch: PodWatch = field(kw_only=True)

    def check(self) -> None:
        self.watch.raise_failure()

    def confirm_alive(self) -> None:
        self.watch.confirm_alive()


class ClusterSite:
    on_cpu = False

    def __init__(self, step: Step, spec: EngineOptions, branch: Branch, folders: lora.ModelFolders) -> None:
        """`spec` names only this branch's model and GPU."""
        self.model, self.revision, self.fingerprint = spec.model[0], folders.revision, folders.fingerprint
        self._step, self._spec, self._branch, self._folders = step, spec, branch, folders
        self._cluster, self._engine, self._starts = step.cluster, engine_of(spec), 0
        self.simulated_settings = self._engine.simulated_settings
        self._engine.prepare_pod(step.cluster, spec, folders)
        self._config, self._stored_bytes = hub.config_in(Path(folders.base)), hub.stored_bytes(folders.base)
        self.context_tokens = self._engine.parse_settings(spec.set).get("max_model_len") or context_of(self._config)
        tokenizer = Path(folders.tokenizer)
        self.tokenizer = Tokenizer(self.model, tokenizer) if (tokenizer / hub.TOKENIZER_FILES[0]).exists() else None

    @property
    def engine_budget(self) -> float:
        """Each branch gets an equal part, less what its nodes cost while they wait to be scaled down."""
        spec, full = self._spec, workflow.spec_fields(self._step.workflow)
        idle_h = (spec.parallel or 1) * self._engine.most_gpus_per_replica(spec) * self._cluster.lab.scale_down_s / 3600
        return (spec.budget or 0) / len(full["model"]) / len(full["gpu"]) - idle_h * spec.price[spec.site]

    def default_space(self) -> dict[str, Dimension]:
        return self._spec.space  # It was filled in before the workflow was created.

    def gpus_for(self, settings: Settings, /) -> int:
        return self._engine.gpus_per_replica(self._spec, settings)

    def deployment_files(self, settings: dict[str, Any]) -> dict[str, str]:
        return self._engine.deployment_files(self._cluster.lab, self._spec, self._folders, settings)

    def sized_settings(self, request_tokens: int, changes: Settings, /) -> dict[str, Any]:
        return self._engine.sized_settings(self._spec, changes, request_tokens, self._config)

    def cache_tokens(self, request_tokens: int, settings: Settings, /) -> float | None:
        return self._checks(request_tokens).cache_tokens(settings, self._spec.site)

    def why_cannot_start(self, request_tokens: int, settings: Settings, /) -> str | None:
        checks = self._checks(request_tokens)
        return checks.why_refused(settings) or checks.why_no_fit(settings, self._spec.site)

    def _checks(self, request_tokens: int) -> StartChecks:
        return StartChecks(self._spec, self._cluster.lab, request_tokens, self._config, self._stored_bytes)

    @contextlib.contextmanager
    def serving(self, request_tokens: int, logs: Path, changes: Settings, /) -> Iterator[Server]:
        cluster, spec, meter = self._cluster, self._spec, self._step.meter
        gpu_count = self.gpus_for(changes) * spec.replicas
        if reason := self.why_cannot_start(request_tokens, changes):
            raise CrashError(reason)
        release = self._new_release(self.sized_settings(request_tokens, changes))
        watch = PodWatch(cluster.kube, release.name, self._engine, spec.replicas)
        self._step.remove_leftovers(self._branch)
        reservation = shared_state.reservation_from_now(cluster.lab, spec, gpu_count, self._branch.run_key)
        self._check_budget(reservation)
        meter.begin(release.name, reservation)
        server: Server | None = None

        def count_gpu_time() -> None:
            meter.extend(release.name, under_load_s=server.under_load_s if server else 0)
            self._check_budget()

        def why_not_ready() -> health.NotReady | None:
            count_gpu_time()
            return watch.why_not_ready()

        try:
            cluster.say(f"Starting {self._engine.title} on {gpu_count} × {spec.site}")
            self._install(release)
            health.wait(f"the engine on {spec.site}", why_not_ready, cluster.say, _START_TIMEOUT_S)
            meter.extend(release.name, ready_s=time.time())
            server = self._server(release, watch, gpu_count)
            with watch.repeating(count_gpu_time), watch.repeating(watch.poll):
                yield server
        finally:
            try:
                self._remove(release.name, watch.pods, logs)
            finally:
                meter.extend(release.name, under_load_s=server.under_load_s if server else 0, released=True)

    def _new_release(self, settings: Settings) -> Release:
        step, owner = self._step, self._step.pod["metadata"]["uid"]
        # Each start has a new name, so that the removal of an earlier one cannot affect it.
        self._starts += 1
        name = f"e-{model_slug(self.model)}-{digest(owner, str(self._starts))[:8]}"
        labels = {
            LAB_LABEL: self._cluster.lab.name,
            BENCHMARK_LABEL: step.benchmark,
            GPU_LABEL: self._spec.site,
            releases.BRANCH_LABEL: self._branch.key,
            releases.OWNER_LABEL: owner,
            releases.DEADLINE_LABEL: str(math.ceil(time.time() + step.left_s)),
        }
        scratch = step.folder / name
        return Release(self._engine, self._cluster, self._spec, self._folders, settings, name, labels, scratch)

    def _install(self, release: Release) -> None:
        self._engine.install(release)
        # With this owner, Kubernetes frees the GPU when the workflow is deleted, even if no part of labctl runs.
        owned = {"metadata": {"ownerReferences": owned_by(self._step.pod)}}
        for deployment in releases.parts(self._cluster.kube, "Deployment", release.name):
            self._cluster.kube.patch("Deployment", name_of(deployment), owned)

    def _server(self, release: Release, watch: PodWatch, gpu_count: int) -> Server:
        lab, spec, engine, pods = self._cluster.lab, self._spec, self._engine, watch.engine_pods
        # Requests go to the pod's own address. A Service lags behind its pods, and would add a hop to the latencies.
        endpoint = look_up(endpoint_of(spec, endpoint_of_pod(watch.entry_pod).url, self.model)).endpoint
        server = ClusterServer(endpoint, engine.name, release.settings["max_model_len"], gpu_count, watch=watch)
        server.settings = {**release.settings, "replicas": spec.replicas}
        server.telemetry.append(watch.read_restarts)
        server.versions["image"] = pods[0]["spec"]["containers"][0]["image"]
        version = engine.read_version(endpoint_of_pod(pods[0]), timeout_s=engine_pods.TIMEOUT_S)
        server.versions[engine.version_key] = version or "unknown"
        self._describe_hardware(server, pods)
        engine.describe_pod(server, self._cluster, pods[0])
        if spec.records_telemetry:
            if engine.metric_names:  # Each replica is read at its own address, because the router has other figures.
                pages = [monitoring.MetricsPage.fetch(endpoint_of_pod(pod), engine.metrics_path) for pod in pods]
                monitoring.add_engine_metrics(server, pages)
            monitoring.add_dcgm(server, lab.prometheus_url, release.name)
            server.gpu_readings_lag_s = lab.dcgm_interval or 0
        return server

    def _describe_hardware(self, server: Server, pods: list[Object]) -> None:
        """From the labels of the nodes that the pods actually run on."""
        cards = []
        for pod in pods:
            labels = labels_of(self._cluster.kube.get("Node", pod["spec"]["nodeName"]) or {"metadata": {}})
            memory = labels.get("nvidia.com/gpu.memory", "")
            card = {
                "name": next((labels[key] for key in _PRODUCT_LABELS if key in labels), None),
                "node": pod["spec"]["nodeName"],
                "driver": labels.get("nvidia.com/cuda.driver-version.full"),
                "memory_mib": int(memory) if memory.isdecimal() else None,
            }
            cards += [card] * (server.gpu_count // self._spec.replicas)
        asked, products = self._spec.site, sorted({str(card["name"]) for card in cards if card["name"]})
        server.hardware = {"device": f"{len(cards)} × {' and '.join(products) or asked}", "gpus": cards}
        if not products:
            server.notes.append(f"No label of its node confirms that the GPU is a {asked}.")
        elif asked in gpus.CATALOG and any(not gpus.name_for(gpus.of_product(each), [asked]) for each in products):
            server.notes.append(f"This ran on {' and '.join(products)}, though the lab calls that GPU {asked}.")

    def _check_budget(self, *planned: shared_state.Reservation) -> None:
        if self._spec.budget:
            self._step.meter.check_budget(self._spec.budget, self._cluster.lab.scale_down_s, planned)

    def _remove(self, release: str, pods: list[Object], logs: Path) -> None:
        """Frees the GPUs, and saves the pods' logs."""
        cluster = self._cluster
        texts = {
            name_of(pod): cluster.kube.log(name_of(pod), pod["spec"]["containers"][0]["name"], health.LOG_LINES)
            for pod in pods
        }

        def why_not_gone() -> health.NotReady | None:
            releases.free_gpus(cluster.kube, release)
            return health.NotReady("stopping") if releases.parts(cluster.kube, "Pod", release) else None

        try:
            health.wait("releasing the GPU", why_not_gone, lambda _: None, timeout_s=20)
            cluster.helm.uninstall(cluster.kube, release)
        except LabError as error:
            cluster.say(f"{error}; the operator will finish removing the engine")
        try:
            logs.mkdir(parents=True, exist_ok=True)
            for name, text in texts.items():
                (logs / f"{name}.log").write_text(text, encoding="utf-8")
        except OSError as error:  # This must not hide why the engine was stopped.
            cluster.say(f"Could not save the engine's log in {logs}: {error.strerror}")
