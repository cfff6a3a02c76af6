"""Estimates what fits on a GPU under vLLM. docs/performance.md gives the known errors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from labctl.core.errors import InputError
from labctl.core.gpus import GpuSpecs
from labctl.models.architecture import ModelShape, Weights
from labctl.models.layers import Attention
from labctl.models.quantization import WeightFormat, format_named

GIB = 2**30
# labctl starts vLLM with these unless they are set.
SCHEDULER_DEFAULTS = {"max_num_seqs": 256, "max_num_batched_tokens": 2048, "gpu_memory_utilization": 0.9}
# These settings change memory in ways that are not modelled. Each name also stands for those that begin with it.
_NOT_MODELLED = (
    "cpu_offload_gb", "offload_", "kv_cache_memory_bytes", "num_gpu_blocks_override", "quantization_config",
    "speculative_config", "decode_context_parallel_size", "prefill_context_parallel_size", "mamba_cache_dtype",
    "mamba_ssm_cache_dtype", "disable_sliding_window", "disable_hybrid_kv_cache_manager", "kv_cache_dtype_skip_layers",
)  # fmt: skip
# The settings that decide whether a model fits.
MEMORY_SETTINGS = (
    "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "gpu_memory_utilization", "quantization",
    "dtype", "kv_cache_dtype", "max_model_len", *_NOT_MODELLED,
)  # fmt: skip
# CUDA offers about this much less than the driver reports: 479 MiB on an H100, and 483 MiB on an RTX 4090.
_DRIVER_MIB = 480
_BLOCK_TOKENS = 16
# With sparse attention, an FP8 cache keeps scales and 16-bit positions too.
_SPARSE_FP8_BYTES = 656


class MemoryFit(NamedTuple):
    """What vLLM needs on each GPU besides the weights and the KV cache. Fitted by `benchmarks.estimate`."""

    # Outside PyTorch, and in addition the buffers for communication under tensor parallelism.
    runtime_gib: float = 0.25
    communication_gib: float = 1.85
    # Sampling needs a fixed part, and these bytes for each request and each token of the vocabulary.
    sampler_gib: float = 0.07
    sampler_bytes: float = 14.9
    # CUDA graphs.
    graphs_gib: float = 0.43
    graph_layer_gib: float = 0.015


@dataclass(frozen=True)
class MemoryModel:
    """One engine. With data parallelism that is one of the ranks, which share the experts among them."""

    shape: ModelShape
    card: GpuSpecs
    settings: Mapping[str, Any]
    memory_fit: MemoryFit = field(default=MemoryFit(), kw_only=True)

    def __post_init__(self) -> None:
        unknown = [name for name, value in self.settings.items() if value and name.startswith(_NOT_MODELLED)]
        if self._cache_dtype not in ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_ds_mla"):
            unknown.append(f"kv_cache_dtype={self._cache_dtype}")
        if unknown:
            raise InputError(f"labctl cannot estimate how {unknown[0]} changes memory; leave it out of --set")

    def count(self, setting: str) -> int:
        return int(self.settings.get(setting, SCHEDULER_DEFAULTS.get(setting, 1)))

    @property
    def tensor_parallel(self) -> int:
        return self.count("tensor_parallel_size")

    @property
    def gpus(self) -> int:
        return self.tensor_parallel * self.count("pipeline_parallel_size")

    @property
    def _cache_dtype(self) -> str:
        return str(self.settings.get("kv_cache_dtype") or "auto")

    @property
    def _value_bytes(self) -> int:
        return 4 if self.settings.get("dtype") in ("float32", "float") else 2

    def format_of(self, kind: Weights) -> WeightFormat:
        """The `quantization` setting applies to a checkpoint that is not quantised."""
        chosen = kind.stored_as
        if not self.shape.quantization and kind.role in ("dense", "expert"):
            chosen = format_named(str(self.settings.get("quantization") or ""))
        return chosen or WeightFormat(8 * self._value_bytes)

    def split_of(self, kind: Weights) -> int:
        """Among how many GPUs each of these matrices is divided."""
        if kind.role == "expert":
            return self.tensor_parallel * self.count("data_parallel_size")
        return min(self.tensor_parallel, kind.max_split or self.tensor_parallel)

    def shard_bytes(self, kind: Weights) -> float:
        """The bytes of these weights on one GPU, summed over the stages of a pipeline."""
        if kind.role == "encoder" and self.settings.get("language_model_only"):
            return 0
        shape = self.shape
        return shape.weights[kind] * shape.size_correction * self.format_of(kind).bits / 8 / self.split_of(kind)

    @cached_property
    def weight_bytes(self) -> float:
        """Summed over the engine's GPUs."""
        shards = (self.shard_bytes(kind) * self._padding(kind) for kind in self.shape.weights)
        return self.tensor_parallel * sum(shards)

    def _padding(self, kind: Weights) -> float:
        """The kernels for MXFP4 experts round both of their dimensions up."""
        if kind.role != "expert" or self.shape.quantization != "mxfp4":
            return 1
        split = 1 if self.settings.get("enable_expert_parallel") else self.split_of(kind)
        hidden, width = self.shape.hidden, self.shape.expert_width / split
        return _round_up(hidden, 256) * _round_up(width, 128) / (hidden * width)

    def token_bytes(self, layer: Attention) -> float:
        """What a token adds to one layer's cache on one GPU, without the index of sparse attention."""
        is_fp8 = self.shape.has_fp8_cache if self._cache_dtype == "auto" else "fp8" in self._cache_dtype
        if is_fp8 and layer.top_tokens:
            return _SPARSE_FP8_BYTES
        return layer.kv_values * (1 if is_fp8 else self._value_bytes) / min(self.tensor_parallel, layer.kv_heads)

    @property
    def state_bytes(self) -> int:
        """What the layers with linear attention keep for one request, summed over the GPUs."""
        return sum(layer.state_bytes * count for layer, count in self.shape.linear_attention.items())

    def cache_bytes(self, tokens: float) -> float:
        """The KV cache and the state of one request, summed over the GPUs."""
        on_one_gpu = sum(
            count * min(tokens, layer.window or tokens) * (self.token_bytes(layer) + layer.index_bytes)
            for layer, count in self.shape.attention.items()
        )
        return max(1, self.tensor_parallel * on_one_gpu + self.state_bytes)

    def allocated_bytes(self, tokens: float) -> float:
        """The same, with what vLLM loses because all its blocks must have one size."""
        shape = self.shape
        if shape.attention and shape.linear_attention:  # A block grows until it can hold one layer's state.
            state_bytes = self.state_bytes / sum(shape.linear_attention.values()) / self.tensor_parallel
            block_tokens = _round_up(state_bytes / self.token_bytes(next(iter(shape.attention))), _BLOCK_TOKENS)
            return self.cache_bytes(_round_up(tokens, block_tokens))
        # Layers with a window and without form groups of one size, and the last group is filled with empty layers.
        sliding = sum(count for layer, count in shape.attention.items() if layer.window)
        fewer, more = sorted((sliding, shape.layers - sliding))
        group = more if more < 1.5 * fewer or not fewer else fewer
        return self.cache_bytes(tokens) * (_round_up(fewer, group) + _round_up(more, group)) / shape.layers

    @property
    def activation_bytes(self) -> float:
        """The peak on one GPU, which is that of sampling or of a full batch in the feed-forward layers."""
        shape, fit, tokens = self.shape, self.memory_fit, self.count("max_num_batched_tokens")
        sampling = fit.sampler_gib * GIB + fit.sampler_bytes * shape.vocabulary * self.count("max_num_seqs")
        forward = tokens * (3 * shape.mlp_width / self.tensor_parallel + 4 * shape.hidden) * self._value_bytes
        width = shape.expert_width / self.tensor_parallel
        workspace = tokens * shape.chosen_experts * (max(width, shape.hidden) + max(2 * width, shape.hidden))
        return max(sampling, forward) + workspace * self._value_bytes

    @property
    def graph_bytes(self) -> float:
        """The CUDA graphs on one GPU."""
        fit, layers = self.memory_fit, self.shape.layers / self.count("pipeline_parallel_size")
        return 0 if self.settings.get("enforce_eager") else (fit.graphs_gib + fit.graph_layer_gib * layers) * GIB

    @property
    def runtime_bytes(self) -> float:
        """What one GPU holds outside PyTorch."""
        fit = self.memory_fit
        return (fit.runtime_gib + (fit.communication_gib if self.tensor_parallel > 1 else 0)) * GIB

    @property
    def usable_bytes(self) -> float:
        share = float(self.settings.get("gpu_memory_utilization", SCHEDULER_DEFAULTS["gpu_memory_utilization"]))
        return self.gpus * max(0, self.card.memory_mib - _DRIVER_MIB) * 2**20 * share

    @property
    def _bytes_besides_cache(self) -> float:
        return self.weight_bytes + self.gpus * (self.activation_bytes + self.graph_bytes + self.runtime_bytes)

    @property
    def free_cache_bytes(self) -> float:
        """The memory that is left for the KV cache."""
        return max(0, self.usable_bytes - self._bytes_besides_cache)

    def why_it_cannot_serve(self, tokens: int, surely: bool = False) -> str | None:
        """Returns why a request of `tokens` cannot be served, or None if it can.

        With `surely`, it reports only what is certain. Use that when the answer causes a measurement to be skipped.
        """
        if self.shape.heads % self.tensor_parallel:
            return f"its {self.shape.heads} attention heads do not divide among {self.tensor_parallel} GPUs"
        tokens = self.settings.get("max_model_len") or tokens
        needed = self._bytes_besides_cache + self.allocated_bytes(tokens)
        # Padding and working memory depend on the engine's version, and an encoder may be turned off.
        language = sum(self.shard_bytes(kind) for kind in self.shape.weights if kind.role != "encoder")
        at_least = 0.97 * (self.tensor_parallel * language + self.cache_bytes(tokens))
        if (at_least if surely else needed) <= self.usable_bytes:
            return None
        return f"it needs about {needed / GIB:.1f} GiB, and {self.gpus} GPU(s) offer {self.usable_bytes / GIB:.1f}"

    def max_concurrency(self, tokens: int) -> int:
        return int(self.free_cache_bytes // self.allocated_bytes(tokens))


def _round_up(value: float, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
