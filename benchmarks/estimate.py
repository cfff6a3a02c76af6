"""Fits `estimate` to public measurements of vLLM, and prints its errors on data that the fit did not see.

    python -m benchmarks.estimate FOLDER [CHECK.csv ...]

FOLDER holds `measured` and `model-configs`: docs/performance.md says what they are. A CHECK file has the columns of
aiconfigurator_aggregated.csv, and is never fitted. Every error that is printed comes from the simulator.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from benchmarks import estimate_memory, estimate_runs
from labctl.models import step_cost
from labctl.models.step_cost import SpeedFit

# Plausible round numbers. The fit starts from them and is drawn towards them, because many constants can stand in for
# each other on the few cards of the data, and only sensible values carry over to other cards.
START = SpeedFit(
    dense_bandwidth=0.9, expert_bandwidth=0.8, cache_bandwidth=0.8, dense_compute=0.8, expert_compute=0.5,
    attention_compute=0.5, dense_weight_ps=0.03, halving_pflops=10, unpacking_ps=0.3, unpacking_tflops=400, layer_us=50,
    routing_us=40, scaling_us=20, activation_bytes=40, routing_evenness=2, link_us=5, pcie_us=20, pcie_gb_s=12,
    request_us=10, prefill_layer_us=100, frontend_ms=10, frontend_token_us=3,
)  # fmt: skip
_PULL = 0.2
_HIGHEST = [1 if name.endswith(("_bandwidth", "_compute")) else np.inf for name in SpeedFit._fields]
# The weights of TTFT and TPOT in the fit. TTFT depends more on details of the load that the data do not record.
_WEIGHTS = np.array([0.25, 1])


def _stacked(values):
    """Turns named tuples of numbers, which may be nested, into one of arrays."""
    if isinstance(values[0], tuple):
        return type(values[0])(*map(_stacked, zip(*values, strict=True)))
    return np.array(values, dtype=float)


class Fitter:
    """Fits on a closed form of the closed loop, scaled for each run to what the simulator gives for it."""

    def __init__(self, runs):
        self.measured_s = np.array([(run.ttft_s, run.tpot_s) for run in runs])
        lengths = [int(run.inputs + run.outputs) for run in runs]
        self._work = _stacked([run.deployment.work(n) for run, n in zip(runs, lengths, strict=True)])
        engines = [run.deployment.engine_model(n) for run, n in zip(runs, lengths, strict=True)]
        self._inputs, self._outputs = np.array([(run.inputs, run.outputs) for run in runs]).T
        self._clients = np.array([min(run.concurrency, run.requests) for run in runs])
        self._rounds = np.array([run.requests for run in runs]) / self._clients
        self._budget, slots, cache = np.array(
            [(e.max_num_batched_tokens, e.max_num_seqs, e.cache_tokens) for e in engines]
        ).T
        self._running = np.clip(cache / (self._inputs + self._outputs / 2), 1, np.minimum(slots, self._clients))
        self.shipped_s = np.array([run.simulated_s(SpeedFit()) for run in runs])
        self._scale = self.shipped_s / self._closed_form_s(SpeedFit())
        # A model on a GPU counts with the root of its number of runs, so that a long sweep does not drown the others.
        groups = pd.Series([(run.name, run.gpu) for run in runs])
        self._weights = groups.map(groups.value_counts()).to_numpy(float)[:, None] ** -0.5

    def _closed_form_s(self, fit):
        work, inputs, outputs, running = self._work, self._inputs, self._outputs, self._running
        chunks = np.ceil(inputs / self._budget)
        mixed_steps = np.minimum(outputs, running * chunks)
        mixed_s = step_cost.tokens_s(work, fit, running + running * inputs / mixed_steps) + step_cost.prefill_s(
            work, fit
        )
        plain_s, pairs_s = step_cost.tokens_s(work, fit, running), step_cost.pair_s(work, fit) * inputs**2 / 2
        decoding_s = step_cost.decoding_request_s(work, fit) + step_cost.context_token_s(work, fit) * (
            inputs + outputs / 2
        )
        prefills_s = (mixed_s - plain_s) * mixed_steps / running + pairs_s
        tpot_s = plain_s + running * decoding_s + (running - 1) * prefills_s / outputs
        full_s = step_cost.tokens_s(work, fit, self._budget) + step_cost.prefill_s(work, fit)
        first_round_s = running / 2 * (full_s * inputs / self._budget + pairs_s)
        ttft_s = fit.frontend_ms * 1e-3 + fit.frontend_token_us * 1e-6 * inputs + prefills_s + 2.5 * tpot_s
        ttft_s += first_round_s / self._rounds + (self._clients / running - 1) * outputs * tpot_s
        return np.column_stack([ttft_s, tpot_s])

    def fit(self, used):
        def residuals(logs):
            errors = np.log(self._scale * self._closed_form_s(SpeedFit(*np.exp(logs))) / self.measured_s)
            # Beyond about 5%, an error counts with its size and not with its square.
            softened = errors / (1 + (errors / 0.05) ** 2) ** 0.25
            return np.append((softened * np.sqrt(_WEIGHTS * self._weights))[used], _PULL * (logs - np.log(START)))

        return SpeedFit(*np.exp(least_squares(residuals, np.log(START), bounds=(-np.inf, np.log(_HIGHEST))).x))


def errors_of(runs, simulated_s):
    rows = pd.DataFrame({name: [getattr(run, name) for run in runs] for name in ("source", "name", "gpu", "kind")})
    rows[["ttft", "tpot"]] = np.array(simulated_s) / [(run.ttft_s, run.tpot_s) for run in runs] - 1
    return rows


def left_out_in_turn(fitter, runs, groups):
    fits = {group: fitter.fit(np.array(groups) != group) for group in set(groups)}
    return errors_of(runs, [run.simulated_s(fits[group]) for run, group in zip(runs, groups, strict=True)])


def show(title, errors, by):
    print(f"\n{title:44} runs    TPOT    bias 9 of 10    TTFT")
    for key, rows in [*errors.groupby(["kind", by]), *errors.groupby(["kind"]), (["all"], errors)]:
        tpot = rows.tpot.abs()
        # An interval is drawn around the estimate, so this error is relative to the estimate.
        most = (tpot / (1 + rows.tpot)).quantile(0.9)
        figures = f"{tpot.median():8.1%}{rows.tpot.median():+8.1%}{most:8.1%}{rows.ttft.abs().median():8.1%}"
        print(f"{' '.join(key)[:44]:44}{len(rows):5}{figures}")


def main(folder, checks):
    estimate_memory.report(folder)
    data = folder / "measured"
    runs = [
        *estimate_runs.aiconfigurator(folder, data / "aiconfigurator_aggregated.csv"),
        *estimate_runs.cloudrift(folder, data / "cloudrift_serving.csv"),
        *estimate_runs.recorded(folder, data / "requests"),
    ]
    fitter = Fitter(runs)
    fit = fitter.fit(np.ones(len(runs), dtype=bool))
    print("\nSpeed, fitted to all:", ", ".join(f"{name}={value:.3g}" for name, value in fit._asdict().items()))
    show("As shipped, on the data of its fit", errors_of(runs, fitter.shipped_s), "source")
    gpus = [run.gpu.removesuffix("-workstation") for run in runs]
    show("Each GPU left out", left_out_in_turn(fitter, runs, gpus), "gpu")
    # The B300 runs as fast as the B200 in all but FP4, so leaving out only one of them is an easy test.
    show(
        "The same, B200 and B300 as one",
        left_out_in_turn(fitter, runs, [gpu.replace("b300", "b200") for gpu in gpus]),
        "gpu",
    )
    for file in checks:
        unseen = list(estimate_runs.aiconfigurator(folder, file))
        show(
            f"Never fitted: {Path(file).name}",
            errors_of(unseen, [run.simulated_s(SpeedFit()) for run in unseen]),
            "gpu",
        )

    old = list(estimate_runs.iog(folder, data / "iog_vllm_4090.csv"))
    errors = errors_of(old, [run.simulated_s(SpeedFit()) for run in old])
    errors["gpus"] = ["one GPU" if run.deployment.gpus == 1 else "several GPUs" for run in old]
    show("Never fitted: vLLM 0.8.5 on RTX 4090", errors, "gpus")
    print("\nNever fitted: the time of offline batches under the vLLM of 2024")
    batches = pd.DataFrame(estimate_runs.argonne_errors(folder, data / "llm_inference_bench_vllm.csv"))
    for gpu, errors in batches.groupby(0)[1]:
        print(f"{gpu:44}{len(errors):5}{errors.abs().median():8.1%}{errors.median():+8.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
