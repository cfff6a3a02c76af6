"""Estimates what fits on a GPU under vLLM, and how fast it runs. docs/sizing.md gives the known errors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from labctl.core.gpus import GpuSpecs
from labctl.models.architecture import ModelShape, bits_of

# The memory that vLLM uses on each GPU for activations and CUDA graphs. The KV cache gets the rest.
_WORKING_BYTES = 1.5 * 2**30
# The settings that decide whether a model fits.
MEMORY_SETTINGS = (
    "tensor_parallel_size", "pipeline_parallel_size", "gpu_memory_utilization", "quantization", "dtype",
    "kv_cache_dtype", "max_model_len", "cpu_offload_gb",
)  # fmt: skip


class RooflineFit(NamedTuple):
    """Fitted by `benchmarks.estimate`."""

    # The share of peak performance reached when reading weights, reading the KV cache, and computing.
    weights: float = 0.95
    cache: float = 0.77
    compute: float = 0.87
    # A step's fixed cost for each layer.
    layer_us: float = 71
    # The cost of moving data between GPUs and within a GPU, per token, layer and hidden dimension.
    exchange_ps: float = 21
    activation_bytes: float = 63
    # The compute cost of decoding a token relative to prefilling one, not counting KV cache reads.
    decoding: float = 1.9
    # The number of prefills that a request waits for is the concurrency raised to this power.
    crowding: float = 0.49


FITTED = RooflineFit()


@dataclass(frozen=True)
class RooflineModel:
    shape: ModelShape
    card: GpuSpecs
    settings: Mapping[str, Any]

    @property
    def tensor_parallel(self) -> int:
        return int(self.settings.get("tensor_parallel_size", 1))

    @property
    def gpus(self) -> int:
        return self.tensor_parallel * int(self.settings.get("pipeline_parallel_size", 1))

    @property
    def quantization(self) -> str:
        return (self.shape.quantization or str(self.settings.get("quantization") or "")).lower()

    @property
    def _bytes_per_value(self) -> int:
        return 4 if self.settings.get("dtype") in ("float32", "float") else 2

    def _layer_bytes(self, expert_share: float = 1) -> float:
        weight_bytes = bits_of(self.quantization) / 8 if self.quantization else self._bytes_per_value
        return (self.shape.dense + expert_share * self.shape.experts) * weight_bytes

    @property
    def weight_bytes(self) -> float:
        """Embeddings are not quantised."""
        shape = self.shape
        return self._layer_bytes() + (shape.parameters - shape.dense - shape.experts) * self._bytes_per_value

    def cache_bytes(self, tokens: float) -> float:
        """The KV cache of one request, summed over all GPUs. With fewer KV heads than GPUs, heads are duplicated."""
        shape, value_bytes = (
            self.shape,
            1 if "fp8" in str(self.settings.get("kv_cache_dtype")) else self._bytes_per_value,
        )
        kept = sum(tokens if window is None else min(tokens, window) for window in shape.windows)
        return max(1, kept * shape.kv_numbers * value_bytes * max(1, self.tensor_parallel / (shape.kv_heads or 1)))

    @property
    def usable_bytes(self) -> float:
        return self.gpus * self.card.memory_mib * 2**20 * float(self.settings.get("gpu_memory_utilization", 0.9))

    @property
    def free_cache_bytes(self) -> float:
        """The memory that is left for the KV cache."""
        return max(0, self.usable_bytes - self.weight_bytes - self.gpus * _WORKING_BYTES)

    def why_it_cannot_serve(self, tokens: int, surely: bool = False) -> str | None:
        """Returns why a request of `tokens` cannot be served, or None if it can.

        With `surely`, it reports only what is certain. Use that when the answer causes a measurement to be skipped.
        """
        if self.shape.heads % self.tensor_parallel:
            return f"its {self.shape.heads} attention heads do not divide among {self.tensor_parallel} GPUs"
        needed = self.weight_bytes + self.cache_bytes(self.settings.get("max_model_len") or tokens)
        needed = 0.97 * needed if surely else needed + self.gpus * _WORKING_BYTES
        if needed <= self.usable_bytes or self.settings.get("cpu_offload_gb"):
            return None
        return f"it needs about {needed / 2**30:.1f} GiB, and {self.gpus} GPU(s) offer {self.usable_bytes / 2**30:.1f}"

    def max_concurrency(self, tokens: int) -> int:
        return int(self.free_cache_bytes // self.cache_bytes(tokens))

    def latencies_s(
        self, inputs: int, outputs: int, concurrency: int, fitted: RooflineFit = FITTED
    ) -> tuple[float, float] | None:
        """TTFT and TPOT with this many requests in flight. None for a card whose speed is not known."""
        shape, card, parallel = self.shape, self.card, self.tensor_parallel
        if not (card.bandwidth_gb_s and card.tflops):
            return None
        bytes_per_s, flops = parallel * card.bandwidth_gb_s * 1e9, parallel * 1e12 * fitted.compute
        low_precision_tflops = {"fp8": card.fp8_tflops, "fp4": card.fp4_tflops}
        tflops = next(
            (each for name, each in low_precision_tflops.items() if name in self.quantization and each), card.tflops
        )
        cache_bytes = self.cache_bytes(inputs + outputs / 2)
        running = max(
            1, min(concurrency, self.free_cache_bytes / cache_bytes, self.settings.get("max_num_seqs", math.inf))
        )

        token_s = 2 * (shape.dense + shape.active_share * shape.experts) / (flops * tflops)
        moving_s = fitted.activation_bytes * parallel / bytes_per_s + (1 - 1 / parallel) * fitted.exchange_ps * 1e-12
        token_s += shape.layers * shape.hidden * moving_s
        prefill_s = inputs * token_s + 2 * shape.layers * shape.heads * shape.head_size * inputs**2 / (
            flops * card.tflops
        )
        read = self._layer_bytes(1 - (1 - shape.active_share) ** running) + shape.vocabulary * shape.hidden * 2
        step_s = (read / fitted.weights + running * cache_bytes / fitted.cache) / bytes_per_s
        step_s += shape.layers * fitted.layer_us * 1e-6 + running * token_s * fitted.decoding
        tpot_s = step_s + (running - 1) * prefill_s / outputs
        waiting_s = (concurrency / running - 1) * outputs * tpot_s
        return waiting_s + step_s + prefill_s * running**fitted.crowding, tpot_s
