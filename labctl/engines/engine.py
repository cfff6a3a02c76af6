"""What labctl needs to know about an engine. The defaults describe a plain server with OpenAI's API."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from labctl.core.errors import InputError
from labctl.core.structured_output import is_structured
from labctl.serving import engine_metrics
from labctl.system.crash_patterns import CrashPatterns

if TYPE_CHECKING:
    from labctl.engines.base_settings import SlotSettings
    from labctl.engines.launcher import Launcher
    from labctl.engines.release import Release
    from labctl.kube.client import Object
    from labctl.lab.cluster import Cluster
    from labctl.lab.config import Lab
    from labctl.models import lora
    from labctl.serving.endpoint import Endpoint, ServerApi
    from labctl.serving.next_token import NextTokenApi
    from labctl.serving.server import Server
    from labctl.spec.search_space import Dimension
    from labctl.spec.target import EngineOptions

# Engine settings by name, and the content of a model's config.json.
Settings = Mapping[str, Any]
ModelConfig = Mapping[str, Any]


class Engine:
    """An engine that labctl recognises behind --url, with the metrics and the version that it reports."""

    # Its key in the table, which is also stored in each run.
    name: ClassVar[str]
    # Its name in messages.
    title: ClassVar[str]

    # External load tools can measure an engine only if it speaks OpenAI's API.
    speaks_openai = True
    # Whether the request field `cache_salt` keeps requests with different salts apart in its prefix cache.
    honours_cache_salt = False
    # Whether /v1/models gives the engine's name in `owned_by`.
    names_itself = True
    # The engine that may run inside this one, and whose metrics it then shows.
    wraps: "type[Engine] | None" = None
    # Whether several replicas can stand behind a router.
    has_router = False

    # The routes that may give its version, newest first, and the field of the JSON answer that holds it.
    version_paths: tuple[str, ...] = ()
    version_field = "version"

    metrics_path = "/metrics"
    # How the names on its Prometheus page begin. Empty if labctl reads no metrics from it.
    metric_prefix = ""
    # From its metric names to labctl's. If two give the same reading, the first one that is on the page counts.
    metric_names: ClassVar[Mapping[str, str]] = {}
    # Advice for when the page is missing, such as "start it with --metrics".
    how_to_enable_metrics = ""

    @property
    def version_key(self) -> str:
        """The key of its version in a run's `versions`."""
        return self.name

    def read_version(self, endpoint: "Endpoint", root: str = "", timeout_s: float = 2) -> str | None:
        """`root` is the path under which the engine is served. It is empty unless a proxy adds a prefix."""
        import json

        for path in self.version_paths:
            try:
                answer = json.loads(endpoint.page(root + path, timeout_s) or b"")
            except ValueError:
                continue
            version = self.version_in(answer) if isinstance(answer, dict) else None
            if isinstance(version, str) and re.fullmatch(r"[ -~]{1,80}", version):
                return version
        return None

    def version_in(self, answer: Mapping[str, Any]) -> object:
        return answer.get(self.version_field)

    def wrote_metrics(self, page: str) -> bool:
        return bool(self.metric_prefix) and f"\n{self.metric_prefix}" in f"\n{page}"

    def read_metrics(self, page: str) -> dict[str, float]:
        return engine_metrics.parse(page, self.metric_names)

    def is_router_page(self, page: str) -> bool:
        """Whether this Prometheus page comes from the engine's router."""
        return False

    def own_api(self) -> "ServerApi | None":
        """The API of an engine that does not speak OpenAI's."""
        return None

    def token_id_api(self) -> "NextTokenApi | None":
        """How `quality` asks it for the token that follows some token ids. Without one it cannot be scored."""
        return None


class ManagedEngine(Engine):
    """An engine that labctl can also start: as a process on this machine, as a pod on the cluster, or both."""

    # With this, it needs `launcher`.
    runs_locally = False
    # With this, it needs `manifest` or its own `install`.
    runs_on_cluster = False
    # Whether the build that labctl installs runs only on a GPU. labctl never chooses such an engine for this machine.
    needs_gpu = False
    # The template of its Deployment, such as "kubernetes/9-triton/engine".
    manifest: ClassVar[str]
    # It answers 200 here once it can take requests.
    ready_path = "/health"
    # Whether it loads LoRA adapters in the format of the PEFT library.
    loads_peft = False
    # Whether labctl can start it for requests that generate no text: embeddings and rerank.
    serves_pooling = False
    # Whether labctl starts it so that it can read images, audio and video.
    reads_media = False
    # The settings whose product is the number of GPUs of one replica. Without any, it uses one GPU.
    parallel_settings: tuple[str, ...] = ()
    # How the names begin of the settings that `check_start` checks against each other or against the model.
    interdependent_settings: tuple[str, ...] = ()
    # The settings whose effect the simulator predicts. `tune` needs a start of the engine for any other. Without
    # gpu_memory_utilization, each slot is taken to have room for a whole request, so the KV cache is never full.
    simulated_settings: tuple[str, ...] = ("max_num_seqs", "max_num_batched_tokens")
    crash_patterns = CrashPatterns()

    def check_requests(self, spec: "EngineOptions", has_media: bool, prompt_fields: Sequence[Settings]) -> None:
        """Raises InputError if, as labctl starts it, it cannot serve the spec's requests or those of its prompts."""
        if (has_media or spec.images) and not self.reads_media:
            raise InputError(
                f"labctl cannot start {self.title} for images, audio or video; "
                "pass --engine vllm, or start a server yourself and pass --url"
            )
        if not self.speaks_openai and any(is_structured({**each, **spec.body}) for each in (*prompt_fields, {})):
            raise InputError(f"{self.title} cannot call tools or follow a JSON schema; pass another --engine")

    # Settings

    def settings_model(self) -> "type[SlotSettings]":
        from labctl.engines.base_settings import SlotSettings

        return SlotSettings

    def parse_settings(self, given: Settings) -> dict[str, Any]:
        """The settings as the engine spells them. Raises InputError for an unknown name or a wrong value."""
        return self.settings_model().parse(given, self.title).model_dump(exclude_none=True)

    def sized_settings(
        self, spec: "EngineOptions", changes: Settings, request_tokens: int, config: ModelConfig, on_gpu: bool = True
    ) -> dict[str, Any]:
        """The settings to start with: --set, then `changes`, and defaults that leave room for the spec's load."""
        settings = self.settings_model().parse({**spec.set, **changes}, self.title)
        return settings.sized(spec, request_tokens, config, on_gpu).model_dump(exclude_none=True)

    def default_space(self, gpus: int) -> "dict[str, Dimension]":
        """What `tune` tries without --space. `gpus` is the most that one replica can have, and 0 on a CPU."""
        from labctl.spec.search_space import doubling

        return {"max_num_seqs": doubling(1, 256 if gpus else 32), "max_num_batched_tokens": doubling(256, 8192)}

    def fixed_by(self, given: Settings) -> list[str]:
        """The settings that `tune` leaves out of the default space, because --set has decided them."""
        return list(given)

    def gpus_needed(self, settings: Settings) -> int:
        return int(math.prod(settings.get(name, 1) for name in self.parallel_settings))

    def gpus_per_replica(self, spec: "EngineOptions", changes: Settings) -> int:
        """With `changes` over --set. --resources can ask for more GPUs than the settings need."""
        needed = self.gpus_needed(self.parse_settings({**spec.set, **changes}))
        asked = spec.resources.get("gpu") if self.parallel_settings else None
        if asked and not (asked.isdecimal() and int(asked) >= needed):
            raise InputError(
                f"--resources gpu must be a whole number, and at least the {needed} that the settings need"
            )
        return int(asked or needed)

    def most_gpus_per_replica(self, spec: "EngineOptions") -> int:
        """The most that any settings in the spec's search space need. It checks both ends of each range."""
        widest = {}
        for name, dimension in spec.space.items():
            # An engine may have a second name for a parallel size, so the settings are parsed to find those.
            if max(self.gpus_needed(self.parse_settings({name: value})) for value in dimension.ends) > 1:
                widest[name] = max(dimension.ends)
        return max(self.gpus_per_replica(spec, widest), self.gpus_per_replica(spec, {}))

    # The checks raise InputError, and run before anything starts. `lab` is None for this machine.

    def check_values(self, settings: Settings, lab: "Lab | None") -> None:
        """Checks each of the parsed settings by itself against the release of the engine that would start."""

    def check_given(self, spec: "EngineOptions", lab: "Lab | None") -> None:
        """Checks the values of --set, and both ends of each range of --space."""
        ends = [("--space", {name: value}) for name, dimension in spec.space.items() for value in dimension.ends]
        for source, given in [("--set", spec.set), *ends]:
            settings = self.parse_settings(given)
            try:
                self.check_values(settings, lab)
            except InputError as error:
                raise InputError(f"{source}: {error}") from None

    def check_start(self, sized: Settings, lab: "Lab | None", config: ModelConfig | None) -> None:
        """Checks the settings together, and against the model if its config has been read."""

    def why_refused(
        self, spec: "EngineOptions", changes: Settings, tokens: int, lab: "Lab | None", config: ModelConfig | None
    ) -> str | None:
        """Why it would not start, on any GPU, with `changes` over --set and room for requests of so many tokens."""
        try:
            self.check_start(self.sized_settings(spec, changes, tokens, config or {}), lab, config)
        except InputError as error:
            return str(error)
        return None

    def check_model(self, spec: "EngineOptions", folders: "lora.ModelFolders", lab: "Lab | None") -> None:
        """Checks that it can load the model's files."""

    # As a process

    def check_machine(self) -> None:
        """Checks that it is on this machine, or can be installed there."""

    def launcher(self, spec: "EngineOptions", model: "lora.ModelWithAdapter", say: Callable[[str], None]) -> "Launcher":
        """`spec` names one model."""
        raise NotImplementedError

    # As a pod

    def memory_inputs(self, settings: Settings, config: ModelConfig) -> tuple[Settings, ModelConfig | None]:
        """The settings and the config from which to estimate whether the model fits. Without a config it is tried."""
        return {**settings, "gpu_memory_utilization": 1}, config

    def busy_processes(self, settings: Settings) -> int:
        """How many of its processes each keep a CPU core busy."""
        return 1 + self.gpus_needed(settings)

    def prepare_pod(self, cluster: "Cluster", spec: "EngineOptions", folders: "lora.ModelFolders") -> None:
        """Checks the model's files, and puts on the share whatever else the pod needs."""
        self.check_model(spec, folders, cluster.lab)

    def install(self, release: "Release") -> None:
        """Creates the engine's pods."""
        release.create(self.manifest)

    def describe_pod(self, server: "Server", cluster: "Cluster", pod: "Object") -> None:
        """Adds to `server` what only this engine can tell about its running pod."""

    def deployment_files(
        self, lab: "Lab", spec: "EngineOptions", folders: "lora.ModelFolders", settings: Settings, replicas: int = 1
    ) -> dict[str, str]:
        """The files with which users deploy these settings themselves, by their names."""
        return {}
