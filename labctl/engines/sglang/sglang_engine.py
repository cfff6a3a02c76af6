"""SGLang, which runs on this machine, and on the cluster as a Deployment behind the vLLM stack's router."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from labctl.core.errors import InputError
from labctl.engines.engine import ManagedEngine, ModelConfig, Settings
from labctl.engines.vllm.vllm_engine import Vllm
from labctl.engines.vllm.vllm_names import PARALLEL
from labctl.serving import engine_metrics
from labctl.system.crash_patterns import CrashPatterns

if TYPE_CHECKING:
    from labctl.engines.launcher import Launcher
    from labctl.engines.release import Release
    from labctl.lab.config import Lab
    from labctl.models import lora
    from labctl.serving.next_token import NextTokenApi
    from labctl.spec.search_space import Dimension
    from labctl.spec.target import EngineOptions


class Sglang(ManagedEngine):
    name, title = "sglang", "SGLang"
    runs_locally = runs_on_cluster = needs_gpu = True
    honours_cache_salt = has_router = True
    manifest = "kubernetes/10-sglang/engine"
    parallel_settings = PARALLEL
    interdependent_settings = ("max_model_len", "hf_overrides", "mem_fraction_static")
    # The simulator's steps mix prefill and decode. SGLang's do not, so the size of a batch has another effect there.
    simulated_settings = ("max_num_seqs", "gpu_memory_utilization", "enable_prefix_caching")

    version_paths = ("/server_info", "/get_server_info")
    metric_prefix = "sglang:"
    metric_names = {
        "sglang:num_queue_reqs": "requests_waiting",
        "sglang:num_running_reqs": "requests_running",
        "sglang:spec_accept_rate": "acceptance_rate",
        "sglang:token_usage": "kv_cache_use",
        "sglang:prompt_tokens_total": "prefix_cache_queries",
        "sglang:cached_tokens_total": "prefix_cache_hits",
        "sglang:num_retracted_requests_total": "preemptions",
    } | engine_metrics.latency_histograms("sglang:")
    how_to_enable_metrics = "start SGLang with --enable-metrics"

    # A child logs its traceback and signals the server, which then kills all its processes and itself.
    crash_patterns = CrashPatterns(
        line=r"(?:\[\d{4}-\d\d-\d\d [^]]*\] ?)?(?P<text>.*)",
        fatal=(r"\w+ hit an exception: ",),
        causes=(r"^sglang[\w ]*: error: (.*)",),
        out_of_gpu_memory=(
            "Loaded weights leave no GPU memory",
            "Not enough (?:GPU )?memory",
            "(?:Prefill out|Decode out|Out) of memory. Try to lower",
            "CUDA error: out of memory",
        ),
    )

    def read_metrics(self, page: str) -> dict[str, float]:
        def repeats_the_total(name: str, labels: Mapping[str, str]) -> bool:
            """Each queue is listed in total, with an empty priority, and again for each priority."""
            return name in ("sglang:num_running_reqs", "sglang:num_queue_reqs") and bool(labels.get("priority"))

        ranks = ("tp_rank", "pp_rank", "moe_ep_rank")
        return engine_metrics.parse(page, self.metric_names, skip=repeats_the_total, rank_labels=ranks)

    def token_id_api(self) -> "NextTokenApi":
        from labctl.engines.token_id_apis import SglangTokenApi

        return SglangTokenApi()

    def parse_settings(self, given: Settings) -> dict[str, Any]:
        from labctl.engines.sglang import sglang_settings

        return sglang_settings.parse(given)

    def sized_settings(
        self, spec: "EngineOptions", changes: Settings, request_tokens: int, config: ModelConfig, on_gpu: bool = True
    ) -> dict[str, Any]:
        from labctl.engines.sglang import sglang_settings

        return sglang_settings.sized(spec, changes, request_tokens, config)

    def default_space(self, gpus: int) -> "dict[str, Dimension]":
        """The same as vLLM's, so that both engines are tuned over the same settings."""
        return Vllm().default_space(gpus)

    def fixed_by(self, given: Settings) -> list[str]:
        names = self.parse_settings(given)
        return ["gpu_memory_utilization" if name == "mem_fraction_static" else name for name in names]

    def check_values(self, settings: Settings, lab: "Lab | None") -> None:
        from labctl.engines.sglang import sglang_checks

        sglang_checks.check_values(settings, lab)

    def check_start(self, sized: Settings, lab: "Lab | None", config: ModelConfig | None) -> None:
        from labctl.engines.sglang import sglang_checks

        sglang_checks.check_values(sized, lab)
        sglang_checks.check_context(sized, config or {})

    def check_model(self, spec: "EngineOptions", folders: "lora.ModelFolders", lab: "Lab | None") -> None:
        if folders.adapter:
            raise InputError(
                "labctl does not start SGLang with an adapter; merge it into its base model, or pass --engine vllm"
            )

    def check_machine(self) -> None:
        from labctl.engines.sglang.sglang_server import WHEEL

        WHEEL.check_machine()

    def launcher(self, spec: "EngineOptions", model: "lora.ModelWithAdapter", say: Callable[[str], None]) -> "Launcher":
        from labctl.engines.sglang.sglang_server import SglangLauncher

        return SglangLauncher(self, spec, model, say)

    def memory_inputs(self, settings: Settings, config: ModelConfig) -> tuple[Settings, ModelConfig | None]:
        """The estimate knows only the common settings. Any of SGLang's own may change what fits."""
        from labctl.engines.sglang.sglang_settings import COMMON

        is_known = settings.keys() <= COMMON - {"hf_overrides"}
        return settings, config if is_known else None

    def busy_processes(self, settings: Settings) -> int:
        """The HTTP server, the detokenizer, and one scheduler for each GPU."""
        return 2 + self.gpus_needed(settings)

    def install(self, release: "Release") -> None:
        from labctl.engines.sglang import sglang_pods

        sglang_pods.install(release)

    def deployment_files(
        self, lab: "Lab", spec: "EngineOptions", folders: "lora.ModelFolders", settings: Settings, replicas: int = 1
    ) -> dict[str, str]:
        from labctl.engines.sglang import sglang_pods

        return {"deployment.yaml": sglang_pods.manifests_for_user(self, lab, spec, folders, settings, replicas)}
