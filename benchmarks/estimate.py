"""Fits `estimate` to public measurements of vLLM, and prints the errors of each fit on held-out data.

    python -m benchmarks.estimate FOLDER

FOLDER holds aiconfigurator_vllm_dense.csv and llm_inference_bench_vllm.csv: docs/sizing.md says what they are.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from labctl.core.gpus import CARDS
from labctl.models.architecture import shape_of
from labctl.models.roofline import FITTED, RooflineFit, RooflineModel
from tests.small_models import CONFIGS

# The starting point of the fit: round numbers that were chosen without looking at the data.
START = np.array(RooflineFit(0.8, 0.8, 0.6, 30, 20, 20, 1, 0.5))


def deployment(row):
    settings = {"tensor_parallel_size": row.tensor_parallel, "quantization": row.precision}
    # The data do not say so, but NVIDIA's quantised Llama checkpoints come with an FP8 cache.
    settings["kv_cache_dtype"] = "fp8" if "70B" in row.model else "auto"
    card = CARDS[{"h100_sxm": "h100-sxm", "b200_sxm": "b200"}[row.gpu]]
    return RooflineModel(shape_of(CONFIGS[row.model]), card, settings)


def errors(rows, fitted):
    """Logarithms of estimate over measurement: TTFT and TPOT."""
    each = [
        row.deployment.latencies_s(row.input_len, row.output_len, row.concurrency, fitted) for row in rows.itertuples()
    ]
    return np.log(1000 * np.array(each) / rows[["ttft_ms", "tpot_ms"]].to_numpy())


def fit(rows):
    def residuals(values):
        return np.append(errors(rows, RooflineFit(*values)) * [0.1, 1], 0.1 * np.log(values / START))

    highest = [1, 1, 1, 500, 1000, 1000, 10, 1]
    return RooflineFit(*least_squares(residuals, START, bounds=(1e-3, highest), loss="soft_l1", f_scale=0.1).x)


def medians(logs):
    return " ".join(f"{each:7.1%}" for each in np.atleast_1d(np.median(np.abs(np.exp(logs) - 1), axis=0)))


def main(folder):
    rows = pd.read_csv(folder / "aiconfigurator_vllm_dense.csv").fillna("")
    rows["deployment"] = list(map(deployment, rows.itertuples()))
    print("Fit to all:", {name: round(float(value), 2) for name, value in fit(rows)._asdict().items()})
    print(f"{'median error':40}    TTFT    TPOT\n{'as shipped':40} {medians(errors(rows, FITTED))}")
    for column in ("gpu", "model"):
        for value, left_out in rows.groupby(column):
            print(f"{'without ' + value:40} {medians(errors(left_out, fit(rows.drop(left_out.index))))}")

    batches = pd.read_csv(folder / "llm_inference_bench_vllm.csv").query("model in @CONFIGS")
    for gpu, some in batches.groupby("gpu"):
        logs = []
        for row in some.itertuples():
            card, length = CARDS[{"A100": "a100-40", "H100": "h100-sxm"}[gpu]], row.input_and_output_len
            each = RooflineModel(shape_of(CONFIGS[row.model]), card, {"tensor_parallel_size": row.num_gpus})
            if each.max_concurrency(2 * length) >= row.batch_size:
                logs.append(np.log(each.latencies_s(length, length, row.batch_size)[1] * length / row.latency_s))
        print(f"{f'vLLM of 2024 on {gpu}, {len(logs)} batches':48} {medians(np.array(logs))}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
