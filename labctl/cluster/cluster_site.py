"""An engine on one of the lab's GPUs, seen from the pod that measures it."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labctl.cluster import engine_checks, engine_pods, helm_values, pod_engines, releases, shared_state, workflow
from labctl.cluster.gpu_meter import Meter
from labctl.cluster.workflow import Branch
from labctl.core import gpus
from labctl.core.errors import CrashError, LabError
from labctl.files.atomic import digest
from labctl.kube import health
from labctl.kube.client import ApiError, Object, labels_of, name_of, owned_by
from labctl.kube.labels import BENCHMARK_LABEL, GPU_LABEL, LAB_LABEL
from labctl.lab.cluster import Cluster
from labctl.models import hub, lora
from labctl.models.architecture import context_of
from labctl.models.hub import TOKENIZER_FILES
from labctl.serving import dcgm
from labctl.serving.server import Server
from labctl.sites.url import endpoint_of, look_up
from labctl.spec.search_space import Dimension
from labctl.spec.target import EngineOptions
from labctl.workload.tokenizer import Tokenizer

_START_TIMEOUT_S = 3600
_LOOK_EVERY_S = 1.0
_PRODUCT_LABELS = ("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator", "k8s.amazonaws.com/accelerator")


@dataclass(frozen=True)
class Step:
    """The pod that this process runs in, and its workflow."""

    cluster: Cluster
    pod: Object
    workflow: Object

    @property
    def benchmark(self) -> str:
        return name_of(self.workflow)

    @property
    def left_s(self) -> float:
        """Until the workflow's deadline."""
        return float(self.workflow["spec"]["activeDeadlineSeconds"]) - health.age_s(
            self.workflow["status"]["startedAt"]
        )

    @property
    def folder(self) -> Path:
        return shared_state.folder_of(self.benchmark)

    @functools.cached_property
    def meter(self) -> Meter:
        return Meter(self.cluster.kube, self.benchmark)

    def remove_leftovers(self, branch: Branch | None = None) -> None:
        """Removes the engines that lost pods left behind. They have held their GPUs until now."""
        selector = f"{BENCHMARK_LABEL}={self.benchmark}" + (f",{releases.BRANCH_LABEL}={branch.key}" if branch else "")
        for release in releases.find(self.cluster.kube, selector):
            holds_gpus = bool(releases.parts(self.cluster.kube, "Pod", release))
            try:
                releases.remove(self.cluster, release)
            except LabError:
                if branch:  # Its next engine must not start beside this one. Otherwise the operator finishes it.
                    raise
            if holds_gpus:
                self.meter.close(release)


class ClusterSite:
    on_cpu = False

    def __init__(self, step: Step, spec: EngineOptions, branch: Branch, folders: lora.Folders) -> None:
        """`spec` is of this branch alone."""
        self.model, self.revision, self.fingerprint = spec.model[0], folders.revision, folders.fingerprint
        self._step, self._spec, self._branch, self._folders = step, spec, branch, folders
        self._engine = (pod_engines.Triton if spec.engine == "triton" else pod_engines.Vllm)(
            step.cluster, spec, folders
        )
        self._config = hub.config_in(Path(folders.base))
        own_context = context_of(self._config)
        self.context_tokens: int | None = engine_checks.given_settings(spec).get("max_model_len") or own_context
        self._own_context, tokenizer = own_context, Path(folders.tokenizer)
        self.tokenizer = Tokenizer(self.model, tokenizer) if (tokenizer / TOKENIZER_FILES[0]).exists() else None
        self._gpus_each, self._release, self._starts = 0, "", 0
        self._failure: LabError | None = None

    @property
    def spendable(self) -> float:
        """Each branch has an equal share, less what its nodes cost until they are scaled down."""
        spec, whole = self._spec, workflow.spec_fields(self._step.workflow)
        idle_h = (spec.parallel or 1) * workflow.gpus_of_an_engine(spec) * self._step.cluster.lab.scale_down_s / 3600
        return (spec.budget or 0) / len(whole["model"]) / len(whole["gpu"]) - idle_h * spec.price[spec.site]

    def usual_space(self) -> dict[str, Dimension]:
        return self._spec.space  # `resolving.resolved` has filled it in.

    def gpus_for(self, settings: Mapping[str, Any]) -> int:
        return workflow.gpus_of_an_engine(self._spec, settings)

    def helm_values(self, settings: dict[str, Any]) -> str | None:
        return helm_values.to_serve(self._step.cluster.lab, self._spec, self._folders, settings, replicas=1)

    def obstacle(self, request_tokens: int, settings: Mapping[str, Any], /) -> str | None:
        checks = engine_checks.Checks(self._spec, self._step.cluster.lab, request_tokens, self._config)
        return checks.refusal(settings) or checks.misfit(settings, self._spec.site)

    @contextlib.contextmanager
    def serving(self, request_tokens: int, logs: Path, given: Mapping[str, Any], /) -> Iterator[Server]:
        cluster, spec = self._step.cluster, self._spec
        self._gpus_each, self._failure, self._starts = self.gpus_for(given), None, self._starts + 1
        # New for each start, so that removing what one has left cannot hit the next.
        start = digest(self._step.pod["metadata"]["uid"], str(self._starts))
        self._release = f"e-{workflow.model_slug(self.model)}-{start[:8]}"
        if reason := self.obstacle(request_tokens, given):
            raise CrashError(reason)
        settings = self._engine.sized(given, request_tokens, self._own_context, engine_checks.streams_of(spec))
        watch = engine_pods.Watch(cluster.kube, self._release, spec.replicas, self._engine.health)
        self._step.remove_leftovers(self._branch)
        meter, release = self._step.meter, self._release
        hold = shared_state.hold_of(cluster.lab, spec, self._gpus_each * spec.replicas, self._branch.run_key)
        self._check_budget(hold)
        meter.begin(release, hold)
        server: Server | None = None

        def account() -> None:
            meter.extend(release, under_load_s=server.under_load_s() if server else 0)
            self._check_budget()

        def look() -> health.Trouble | None:
            account()
            return watch.starting()

        try:
            self._install(settings)
            health.wait(f"the engine on {spec.site}", look, cluster.say, _START_TIMEOUT_S)
            meter.extend(release, ready_s=time.time())
            server = self._server(watch, settings)
            with self._repeating(account), self._repeating(watch.look):
                yield server
        finally:
            try:
                self._release_gpus(watch, logs)
            finally:
                meter.extend(release, under_load_s=server.under_load_s() if server else 0, released=True)

    def _install(self, settings: dict[str, Any]) -> None:
        step, cluster, lab = self._step, self._step.cluster, self._step.cluster.lab
        labels = {
            LAB_LABEL: lab.name,
            BENCHMARK_LABEL: step.benchmark,
            GPU_LABEL: self._spec.site,
            releases.BRANCH_LABEL: self._branch.key,
            releases.OWNER_LABEL: step.pod["metadata"]["uid"],
            releases.DEADLINE_LABEL: str(math.ceil(time.time() + step.left_s)),
        }
        resources = helm_values.resources(self._spec, self._gpus_each, Path(self._folders.base), settings)
        cluster.say(f"Starting {self._engine.title} on {self._gpus_each * self._spec.replicas} × {self._spec.site}")
        engine = {"release": self._release, "labels": labels, "resources": resources}
        self._engine.install(engine, settings, step.folder / self._release)
        # With this, Kubernetes itself frees the GPU when the workflow is deleted, though nothing of ours runs.
        for deployment in releases.parts(cluster.kube, "Deployment", self._release):
            cluster.kube.patch("Deployment", name_of(deployment), {"metadata": {"ownerReferences": owned_by(step.pod)}})

    def _server(self, watch: engine_pods.Watch, settings: dict[str, Any]) -> Server:
        lab, spec = self._step.cluster.lab, self._spec
        # By the pod's own address: a Service lags behind its pods, and would add a hop to the figures.
        server = look_up(endpoint_of(spec, engine_pods.url_of(watch.front), self.model))
        server.engine, server.context_tokens = self._engine.name, settings["max_model_len"]
        server.settings = settings | {"replicas": spec.replicas}
        server.gpu_count = self._gpus_each * spec.replicas
        server.check, server.confirm = self._check, lambda: watch.confirm(self._check)
        server.telemetry = [lambda: {"pod_restarts": watch.restarts}]
        if lab.prometheus_url:
            server.telemetry = [*server.telemetry, dcgm.source(lab.prometheus_url, self._release, server.gpu_count)]
            server.gpu_readings_lag_s = lab.dcgm_interval or 0
        server.versions["image"] = watch.engines[0]["spec"]["containers"][0]["image"]
        self._describe_hardware(server, watch.engines)
        self._engine.describe(server, watch.engines)
        return server

    def _describe_hardware(self, server: Server, pods: list[Object]) -> None:
        """From the nodes that the pods really landed on."""
        cards = []
        for pod in pods:
            labels = labels_of(self._step.cluster.kube.get("Node", pod["spec"]["nodeName"]) or {"metadata": {}})
            memory = labels.get("nvidia.com/gpu.memory", "")
            card = {"name": next((labels[key] for key in _PRODUCT_LABELS if key in labels), None)}
            card |= {"node": pod["spec"]["nodeName"], "driver": labels.get("nvidia.com/cuda.driver-version.full")}
            cards += [card | {"memory_mib": int(memory) if memory.isdecimal() else None}] * self._gpus_each
        asked, products = self._spec.site, sorted({str(card["name"]) for card in cards if card["name"]})
        server.hardware = {"device": f"{len(cards)} × {' and '.join(products) or asked}", "gpus": cards}
        if not products:
            server.notes.append(f"No label of its node confirms that the GPU is a {asked}.")
        elif asked in gpus.CATALOG and {gpus.of_product(product) for product in products} != {asked}:
            server.notes.append(f"This ran on {' and '.join(products)}, though the lab calls that GPU {asked}.")

    def _check(self) -> None:
        if self._failure:
            raise self._failure

    @contextlib.contextmanager
    def _repeating(self, check: Callable[[], None]) -> Iterator[None]:
        """Each check has its own thread, so that a slow API server or share holds up no other, nor the measurement."""
        stopping = threading.Event()

        def repeat() -> None:
            while not (self._failure or stopping.wait(_LOOK_EVERY_S)):
                try:
                    check()
                except Exception as error:
                    is_passing = isinstance(error, ApiError) and error.passing
                    if not (is_passing or stopping.is_set()):  # After the stop it may be another engine's.
                        # A check that cannot go on ends the run: the GPU must not be held with nothing watching it.
                        broken = LabError(f"cannot watch the engine any longer: {error!r}")
                        self._failure = error if isinstance(error, LabError) else broken

        threading.Thread(target=repeat, daemon=True).start()
        try:
            yield
        finally:
            stopping.set()

    def _check_budget(self, *planned: shared_state.Hold) -> None:
        if self._spec.budget:
            self._step.meter.check_budget(self._spec.budget, self._step.cluster.lab.scale_down_s, planned)

    def _release_gpus(self, watch: engine_pods.Watch, logs: Path) -> None:
        cluster = self._step.cluster
        texts = {
            name_of(pod): cluster.kube.log(name_of(pod), pod["spec"]["containers"][0]["name"], health.LOG_LINES)
            for pod in watch.pods
        }

        def look() -> health.Trouble | None:
            releases.free_gpus(cluster.kube, self._release)
            return health.Trouble("stopping") if releases.parts(cluster.kube, "Pod", self._release) else None

        try:
            health.wait("releasing the GPU", look, lambda _: None, timeout_s=20)
            cluster.helm.uninstall(cluster.kube, self._release)
        except LabError as error:
            cluster.say(f"{error}; the operator will finish that")
        try:
            logs.mkdir(parents=True, exist_ok=True)
            for name, text in texts.items():
                (logs / f"{name}.log").write_text(text, encoding="utf-8")
        except OSError as error:  # It must not hide why the engine was stopped.
            cluster.say(f"Could not save the engine's log in {logs}: {error.strerror}")
