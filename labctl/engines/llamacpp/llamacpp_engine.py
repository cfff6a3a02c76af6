"""llama.cpp, which runs on this machine."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from labctl.engines.engine import ManagedEngine
from labctl.system.crash_patterns import CrashPatterns

if TYPE_CHECKING:
    from labctl.engines.base_settings import SlotSettings
    from labctl.engines.launcher import Launcher
    from labctl.models import lora
    from labctl.serving.next_token import NextTokenApi
    from labctl.spec.search_space import Dimension
    from labctl.spec.target import EngineOptions


class LlamaCpp(ManagedEngine):
    name, title = "llamacpp", "llama.cpp"
    runs_locally = serves_pooling = True
    parallel_settings = ("tensor_parallel_size",)

    version_key, version_paths, version_field = "llama.cpp", ("/props",), "build_info"
    metric_prefix = "llamacpp:"
    metric_names: ClassVar = {
        "llamacpp:requests_deferred": "requests_waiting",
        "llamacpp:requests_processing": "requests_running",
        "llamacpp:kv_cache_usage_ratio": "kv_cache_use",
        "llamacpp:prompt_tokens_total": "uncached_tokens",
        "llamacpp:prompt_tokens_cached_total": "prefix_cache_hits",
    }
    how_to_enable_metrics = "start llama-server with --metrics"

    crash_patterns = CrashPatterns(
        last_words=(
            r"(GGML_ASSERT.*|\S+ failed: out of memory|failed to allocate .*)",
            r"(error loading model.*|error while handling argument.*|^error: .*)",
        )
    )

    def read_metrics(self, page: str) -> dict[str, float]:
        """It counts the tokens that it computed. Only newer builds also count the cached ones."""
        readings = super().read_metrics(page)
        if (uncached := readings.pop("uncached_tokens", None)) is not None and "prefix_cache_hits" in readings:
            readings["prefix_cache_queries"] = uncached + readings["prefix_cache_hits"]
        return readings

    def token_id_api(self) -> "NextTokenApi":
        from labctl.engines.token_id_apis import LlamaCppTokenApi

        return LlamaCppTokenApi()

    def settings_model(self) -> "type[SlotSettings]":
        from labctl.engines.llamacpp.llamacpp_server import LlamaCppSettings

        return LlamaCppSettings

    def default_space(self, gpus: int) -> "dict[str, Dimension]":
        from labctl.spec.search_space import Dimension, doubling
        from labctl.system.hardware import cores

        return {
            "max_num_seqs": doubling(1, 128 if gpus else 16),
            "max_num_batched_tokens": doubling(128, 4096),
            "ubatch_size": Dimension(choices=[32, 64, 128, 256, 512, 1024]),
        } | ({"threads": Dimension(low=1, high=cores())} if cores() > 1 and not gpus else {})

    def launcher(self, spec: "EngineOptions", model: "lora.ModelWithAdapter", say: Callable[[str], None]) -> "Launcher":
        from labctl.engines.llamacpp.llamacpp_server import LlamaCppLauncher

        return LlamaCppLauncher(spec, model, say, self.parse_settings(spec.set))
