"""Fits the memory model of `estimate` to what vLLM 0.19 logged at its start on H100. Run `benchmarks.estimate`."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from benchmarks.estimate_models import config_of
from labctl.core.gpus import CARDS
from labctl.models.architecture import shape_of
from labctl.models.memory import GIB, MemoryFit, MemoryModel

_FAMILY = "(llama|gemma|granite|phi|mi[sx]tral|kimi|qwen|deepseek|gpt-oss)"


def _deployment(folder, row):
    # The batch limits are vLLM's defaults on H100.
    settings = {"max_num_seqs": 1024, "max_num_batched_tokens": 8192, "dtype": row.dtype.removeprefix("torch.")}
    settings |= {"tensor_parallel_size": row.tp, "pipeline_parallel_size": row.pp, "quantization": row.quantization}
    settings |= {"kv_cache_dtype": row.kv_cache_dtype, "gpu_memory_utilization": row.gpu_memory_utilization}
    return MemoryModel(shape_of(config_of(folder, row.model)), CARDS["h100-sxm"], settings)


def _fit(rows):
    logged = rows[["activation_memory_gib", "non_torch_forward_gib", "cuda_graph_actual_gib"]].to_numpy()

    def residuals(values):
        models = [replace(each, memory_fit=MemoryFit(*values)) for each in rows.deployment]
        parts = [(each.activation_bytes, each.runtime_bytes, each.graph_bytes) for each in models]
        return (np.array(parts) / GIB - logged).ravel()

    return MemoryFit(*least_squares(residuals, [1, 1, 1, 4, 1, 0.01], loss="soft_l1", f_scale=0.1).x)


def _errors(rows, fit):
    """vLLM 0.19 took the memory for CUDA graphs after it had sized the cache. The current release takes it before."""
    for row in rows.itertuples():
        model = replace(row.deployment, memory_fit=fit)
        cache_gib = model.free_cache_bytes / model.gpus / GIB
        yield {
            "weights": model.weight_bytes / model.gpus / GIB / row.weight_memory_gib - 1,
            "cache, against the log as it is": cache_gib / row.kv_cache_memory_gib - 1,
            "cache, against the log less its CUDA graphs": cache_gib
            / (row.kv_cache_memory_gib - row.cuda_graph_actual_gib)
            - 1,
            "tokens, against the log as it is": model.free_cache_bytes / model.allocated_bytes(1) / row.kv_cache_tokens
            - 1,
        }


def report(folder):
    rows = pd.read_csv(folder / "measured" / "vllm_memory.csv").fillna({"quantization": ""})
    rows["deployment"] = [_deployment(folder, row) for row in rows.itertuples()]
    print("Memory, fitted to all:", {name: round(float(value), 3) for name, value in _fit(rows)._asdict().items()})
    families = rows.groupby(rows.model.str.lower().str.extract(_FAMILY, expand=False))
    errors = pd.DataFrame(each for _, some in families for each in _errors(some, _fit(rows.drop(some.index)))).abs()
    print(f"{f'{len(errors)} starts, each family of models left out in turn':52} median  9 of 10    worst")
    for name, each in errors.items():
        print(f"{name:52}{each.median():7.1%}{each.quantile(0.9):9.1%}{each.max():9.1%}")
