"""vLLM, which runs on this machine, and on the cluster as a release of the vLLM production stack's Helm chart."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from labctl.core.errors import InputError
from labctl.core.notation import key
from labctl.core.structured_output import offers_tools
from labctl.engines.engine import ManagedEngine, ModelConfig, Settings
from labctl.engines.vllm.vllm_names import INTERDEPENDENT, PARALLEL
from labctl.serving import engine_metrics
from labctl.system.crash_patterns import CrashPatterns

if TYPE_CHECKING:
    from labctl.engines.launcher import Launcher
    from labctl.engines.release import Release
    from labctl.engines.wheel import Wheel
    from labctl.lab.config import Lab
    from labctl.models import lora
    from labctl.serving.next_token import NextTokenApi
    from labctl.spec.search_space import Dimension
    from labctl.spec.target import EngineOptions


class Vllm(ManagedEngine):
    name, title = "vllm", "vLLM"
    honours_cache_salt = has_router = loads_peft = serves_pooling = reads_media = True
    runs_locally = runs_on_cluster = needs_gpu = True
    parallel_settings, interdependent_settings = PARALLEL, INTERDEPENDENT
    simulated_settings = (*ManagedEngine.simulated_settings, "gpu_memory_utilization", "enable_prefix_caching")

    version_paths = ("/version",)
    metric_prefix = "vllm:"
    metric_names = {
        "vllm:num_requests_waiting": "requests_waiting",
        "vllm:num_requests_running": "requests_running",
        "vllm:kv_cache_usage_perc": "kv_cache_use",
        "vllm:prefix_cache_queries_total": "prefix_cache_queries",
        "vllm:prefix_cache_hits_total": "prefix_cache_hits",
        "vllm:num_preemptions_total": "preemptions",
        "vllm:spec_decode_num_draft_tokens_total": "draft_tokens",
        "vllm:spec_decode_num_accepted_tokens_total": "accepted_tokens",
        # Older releases have these names instead, and a few releases have both.
        "vllm:gpu_cache_usage_perc": "kv_cache_use",
        "vllm:gpu_prefix_cache_queries_total": "prefix_cache_queries",
        "vllm:gpu_prefix_cache_hits_total": "prefix_cache_hits",
    } | engine_metrics.latency_histograms("vllm:")
    how_to_enable_metrics = "start vLLM without --disable-log-stats"

    # A worker fails first, then the engine core and then the API server, each with a long traceback.
    crash_patterns = CrashPatterns(
        line=r"(?:\((?P<process>[^()]* pid=\d+)\) ?)?(?:(?P<level>[A-Z]+) \d\d-\d\d [\d:.]+ \[[^]]*\] ?)?"
        r"(?:\[rank\d+\]: ?)?(?P<text>.*)",
        fatal=(r"(?:WorkerProc|EngineCore) (?:failed to start|hit an exception|encountered a fatal error)",),
        causes=(r"^vllm[\w ]*: error: (.*)", r"(Worker proc .* died unexpectedly[^,]*)"),
        explanations={
            "engine core exited unexpectedly": "its engine core ended with no error of its own, "
            "as when the system kills it for lack of memory"
        },
        out_of_gpu_memory=(
            "No available memory for the cache",
            "Free memory on device .* is less than",  # A healthy start also logs the free memory.
            "To serve at least one request",
            "exceeds available Mamba cache",
        ),
        follow_up_errors=("root cause", "EngineDeadError"),
    )

    def wrote_metrics(self, page: str) -> bool:
        return super().wrote_metrics(page) and (not self.is_router_page(page) or bool(self.read_metrics(page)))

    def read_metrics(self, page: str) -> dict[str, float]:
        def is_the_routers(name: str, labels: Mapping[str, str]) -> bool:
            """The router gives its own figures vLLM's names, with a label for the server in place of the model."""
            return "server" in labels and "model_name" not in labels

        return engine_metrics.parse(page, self.metric_names, skip=is_the_routers)

    def is_router_page(self, page: str) -> bool:
        return bool(re.search(r"^(router_cpu_usage_percent|vllm:healthy_pods_total)[{ ]", page, re.MULTILINE))

    def check_requests(self, spec: "EngineOptions", has_media: bool, prompt_fields: Sequence[Settings]) -> None:
        super().check_requests(spec, has_media, prompt_fields)
        # vLLM parses the calls of gpt-oss and of Mistral's tokenizers without this setting.
        needs_parser = not any(re.search("gpt-oss|tral", model, re.IGNORECASE) for model in spec.model)
        has_parser = "tool_call_parser" in map(key, [*spec.set, *spec.space])
        if (
            needs_parser
            and not has_parser
            and any(offers_tools({**each, **spec.body}) for each in (*prompt_fields, {}))
        ):
            raise InputError(
                "vLLM refuses requests with tools unless it has a parser for the model's calls; pass "
                "--set enable_auto_tool_choice=true and --set tool_call_parser=NAME, such as hermes for Qwen"
            )

    def parse_settings(self, given: Settings) -> dict[str, Any]:
        from labctl.engines.vllm import vllm_settings

        return vllm_settings.parse(given)

    def sized_settings(
        self, spec: "EngineOptions", changes: Settings, request_tokens: int, config: ModelConfig, on_gpu: bool = True
    ) -> dict[str, Any]:
        from labctl.engines.vllm import vllm_settings

        return vllm_settings.sized(spec, changes, request_tokens, config)

    def token_id_api(self) -> "NextTokenApi":
        from labctl.engines.token_id_apis import VllmTokenApi

        return VllmTokenApi()

    def default_space(self, gpus: int) -> "dict[str, Dimension]":
        """Each trial reserves GPUs for the widest choice, so tensor parallel goes no higher than 2 by default."""
        from labctl.spec.search_space import Dimension, doubling

        return {
            "max_num_seqs": doubling(16, 512),
            "max_num_batched_tokens": doubling(512, 16384),
            "gpu_memory_utilization": Dimension(low=0.8, high=0.95, step=0.05),
        } | ({"tensor_parallel_size": Dimension(choices=[1, 2])} if gpus > 1 else {})

    @property
    def wheel(self) -> "Wheel":
        from labctl.engines.vllm.vllm_server import WHEEL

        return WHEEL

    def _is_pinned(self, lab: "Lab | None") -> bool:
        return lab.images.has_default_vllm if lab else self.wheel.is_pinned()

    def check_values(self, settings: Settings, lab: "Lab | None") -> None:
        from labctl.engines.vllm import vllm_checks

        vllm_checks.check_values(settings, self._is_pinned(lab))
        if not lab:
            vllm_checks.check_stays_local(settings)

    def check_start(self, sized: Settings, lab: "Lab | None", config: ModelConfig | None) -> None:
        from labctl.engines.vllm import vllm_checks

        allows_any_length = "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in (json.dumps(lab.values) if lab else os.environ)
        vllm_checks.check_start(sized, self._is_pinned(lab), None if allows_any_length else config)

    def check_model(self, spec: "EngineOptions", folders: "lora.ModelFolders", lab: "Lab | None") -> None:
        from labctl.engines.vllm import vllm_model

        vllm_model.check(spec, folders, self._is_pinned(lab))

    def check_machine(self) -> None:
        self.wheel.check_machine()

    def launcher(self, spec: "EngineOptions", model: "lora.ModelWithAdapter", say: Callable[[str], None]) -> "Launcher":
        from labctl.engines.vllm.vllm_server import VllmLauncher

        return VllmLauncher(self, spec, model, say)

    def memory_inputs(self, settings: Settings, config: ModelConfig) -> tuple[Settings, ModelConfig | None]:
        from labctl.engines.vllm import vllm_checks

        return settings, vllm_checks.overridden(config, settings)

    def busy_processes(self, settings: Settings) -> int:
        """The API servers, the engine cores, and one worker for each GPU."""
        engine_cores = int(settings.get("data_parallel_size", 1))
        api_servers = count if type(count := settings.get("api_server_count")) is int else engine_cores
        return api_servers + engine_cores + self.gpus_needed(settings)

    def install(self, release: "Release") -> None:
        from labctl.engines.vllm import vllm_stack

        vllm_stack.install(release)

    def deployment_files(
        self, lab: "Lab", spec: "EngineOptions", folders: "lora.ModelFolders", settings: Settings, replicas: int = 1
    ) -> dict[str, str]:
        from labctl.engines.vllm import vllm_stack

        return {"values.yaml": vllm_stack.values_for_user(self, lab, spec, folders, settings, replicas)}
