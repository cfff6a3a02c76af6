"""Reads public measurements of vLLM into one form, and replays them in the simulator. Run `benchmarks.estimate`."""

import functools
import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from benchmarks.estimate_models import config_of
from labctl.core.gpus import CARDS, named, of_product
from labctl.models import hub
from labctl.models.architecture import shape_of
from labctl.models.roofline import RooflineModel
from labctl.simulate.requests import Request
from labctl.simulate.simulation import simulate

_AICONFIGURATOR_GPUS = {"b200_sxm": "b200", "b300_sxm": "b300"}


@dataclass(frozen=True)
class Run:
    """One replica under a closed loop, or under Poisson arrivals if it has a `rate`."""

    source: str
    name: str
    gpu: str
    deployment: RooflineModel
    # The mean lengths. Each request's are drawn from within this share of them.
    inputs: float
    outputs: float
    requests: int
    ttft_s: float
    tpot_s: float
    concurrency: int | None = None
    rate: float | None = None
    spread: float = 0
    average: object = np.median
    # The requests as they were recorded. The concurrency is then the mean that was measured.
    arrivals: list | None = None

    @property
    def kind(self):
        return "MoE" if self.deployment.shape.expert_layers else "dense"

    def simulated_s(self, fit):
        """TTFT and TPOT."""
        engine = replace(self.deployment, speed_fit=fit).engine_model(int(self.inputs + self.outputs))
        jobs = simulate(
            engine, self.arrivals or self._drawn(), concurrency=None if self.arrivals else self.concurrency
        ).jobs
        times_s = [(j.first_s - j.start_s, (j.last_s - j.first_s) / (j.request.output_tokens - 1)) for j in jobs]
        return self.average(times_s, axis=0)

    def _drawn(self):
        random = np.random.default_rng(0)
        lengths = random.uniform(1 - self.spread, 1 + self.spread, (self.requests, 2)) * (self.inputs, self.outputs)
        starts_s = random.exponential(1 / self.rate, self.requests).cumsum() if self.rate else [None] * self.requests
        lengths = np.maximum(2, lengths.round()).astype(int).tolist()
        return [(start_s, [Request(*each)]) for start_s, each in zip(starts_s, lengths, strict=True)]


@functools.cache
def _shape(folder, model):
    return shape_of(config_of(folder, model))


def _vllm_defaults(gpu):
    """The batch limits that vLLM chose by the GPU's memory at the time of these measurements."""
    is_large = CARDS[gpu].memory_mib > 70 * 1024 and not gpu.startswith("a100")
    return {"max_num_seqs": 1024 if is_large else 256, "max_num_batched_tokens": 8192 if is_large else 2048}


def aiconfigurator(folder, file):
    """All of vLLM's rows without data parallelism, whose rows do not say whether the concurrency is for each rank.

    The file records no flags. Most rows are from InferenceMAX, whose scripts give the FP8 cache, the token budgets,
    the lengths from 80 to 100% and the ten requests for each client. The others get the token budget that
    aiconfigurator's generator writes. Repeats of one load count as one run.
    """
    rows = pd.read_csv(file).query("engine == 'vllm'").fillna({"precision": "", "version": ""})
    rows = rows[~(rows.attention_data_parallel > 1)]
    load = ["model", "gpu", "precision", "version", "input_tokens", "output_tokens", "concurrency", "tensor_parallel"]
    rows = rows.groupby([*load, "expert_parallel"], as_index=False)[["ttft_ms", "tpot_ms"]].median()
    for row in rows.itertuples():
        gpu, name = _AICONFIGURATOR_GPUS.get(row.gpu, row.gpu.replace("_", "-")), f"{row.model} {row.precision}"
        settings = _vllm_defaults(gpu) | {"tensor_parallel_size": row.tensor_parallel}
        settings["enable_expert_parallel"] = row.expert_parallel > 1
        if gpu in ("b200", "b300") and row.precision != "int4":
            settings["kv_cache_dtype"] = "fp8"
        is_inferencemax = re.search("70B|gpt-oss|MiniMax|Kimi", name)
        if not is_inferencemax:
            settings["max_num_batched_tokens"] = 512 + row.input_tokens + 1500
        elif re.search("MiniMax|Kimi", name) and settings.get("kv_cache_dtype") and row.version >= "0.19":
            settings["max_num_batched_tokens"] = 2 * row.input_tokens
        share = 0.9 if is_inferencemax else 1
        yield Run(
            *("aiconfigurator", name, gpu, RooflineModel(_shape(folder, name), CARDS[gpu], settings)),
            *(share * row.input_tokens, share * row.output_tokens, 10 * row.concurrency),
            *(row.ttft_ms / 1000, row.tpot_ms / 1000, row.concurrency),
            spread=1 / share - 1,
            average=np.mean,
        )


def cloudrift(folder, file):
    """All of vLLM's rows that name their model, had no failed request and ran on a card of the catalog."""
    rows = pd.read_csv(file).query("engine == 'vllm'").dropna(subset="model").fillna({"pp": 1})
    for row in rows[~(rows.failed > 0)].itertuples():
        if (gpu := named(row.gpu) or named(f"rtx{row.gpu}") or of_product(row.gpu)) not in CARDS:
            continue
        flags = re.findall(r"--([\w-]+)[ =]?([^-\s]\S*)?", row.engine_args)
        settings = _vllm_defaults(gpu) | {flag.replace("-", "_"): value or True for flag, value in flags}
        settings |= {"tensor_parallel_size": row.tp, "pipeline_parallel_size": row.pp}
        yield Run(
            *("CloudRift", row.model, gpu, RooflineModel(_shape(folder, row.model), CARDS[gpu], settings)),
            *(row.input_tokens / row.completed, row.output_tokens / row.completed, row.completed // row.replicas),
            *(row.median_ttft_ms / 1000, row.median_tpot_ms / 1000, max(1, row.concurrency // row.replicas)),
        )


def recorded(folder, runs):
    """The runs of LLMServingSim without data parallelism, replayed request by request."""
    for run in sorted(runs.iterdir()):
        meta, rows = (
            hub.read_json(run / "meta.json"),
            pd.read_json(run / "requests.jsonl", lines=True, convert_dates=False).sort_values("queued_ts"),
        )
        if meta["engine_kwargs"]["data_parallel_size"] > 1:
            continue
        gpu = named(run.name.split("-")[0])
        ttft_s, decoding_s = rows.first_token_ts - rows.queued_ts, rows.last_token_ts - rows.first_token_ts
        yield Run(
            *("LLMServingSim", meta["model"], gpu),
            RooflineModel(_shape(folder, meta["model"]), CARDS[gpu], meta["engine_kwargs"]),
            *(rows.input_toks.mean(), rows.output_toks.mean(), len(rows)),
            *(ttft_s.median(), (decoding_s / (rows.output_toks - 1)).median()),
            concurrency=(ttft_s + decoding_s).sum() / (rows.last_token_ts.max() - rows.queued_ts.min()),
            arrivals=[(row.queued_ts, [Request(row.input_toks, row.output_toks)]) for row in rows.itertuples()],
        )


def argonne_errors(folder, file):
    """The errors in the time of offline batches that fit into the cache, under the vLLM of 2024, by GPU."""
    for row in pd.read_csv(file).itertuples():
        if not config_of(folder, row.model):
            continue
        gpu, length = {"A100": "a100-40-sxm", "H100": "h100-sxm"}[row.gpu], row.input_and_output_len
        settings = _vllm_defaults(gpu) | {"tensor_parallel_size": row.num_gpus}
        deployment = RooflineModel(_shape(folder, row.model), CARDS[gpu], settings)
        if deployment.max_concurrency(2 * length) >= row.batch_size:
            jobs = simulate(deployment.engine_model(2 * length), [(0, [Request(length, length)])] * row.batch_size).jobs
            yield gpu, max(job.last_s for job in jobs) / row.latency_s - 1


def iog(folder, file):
    """vLLM 0.8.5 on RTX 4090. Only the mean lengths are known, so they are drawn from 0 to twice the mean."""
    for row in pd.read_csv(file).itertuples():
        settings = {"tensor_parallel_size": row.gpu_count, "async_scheduling": False}
        deployment = RooflineModel(_shape(folder, row.model_id), CARDS["rtx4090"], settings)
        yield Run(
            *("IOG", row.model_id, "rtx4090", deployment),
            *(row.total_input_tokens / row.completed, row.total_output_tokens / row.completed, row.completed),
            *(row.median_ttft_ms / 1000, row.median_tpot_ms / 1000),
            rate=row.request_rate,
            spread=1,
        )
