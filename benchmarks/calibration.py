"""Predictions from one calibration, and `size`, on real engines.

    python -m benchmarks.calibration [vllm] [vllm_size] [llamacpp]

vLLM runs on the simulated GPU, with a step time that is the larger of a memory time and an arithmetic time, which
labctl's model cannot express. Its true capacity comes from a long run of the tests' own engine with that step time.
"""

import dataclasses
import resource
import sys

from benchmarks.sizing import print_sizing, run_labctl
from tests.small_models import MODEL
from tests.standins.simulated import Case
from tests.standins.virtual_engine import Gpu
from tests.testbed import vllm

# About an 8B model on an RTX 4090.
STEP_MS = {"roofline": 1, "step_ms": 17, "prefill_ms": 0.09, "decode_ms": 0.05, "context_ms": 0.00014}
ARGUMENTS = ("--num-gpu-blocks-override=2588", "--max-num-seqs=128", "--max-num-batched-tokens=2048")
# The lengths, and the SLO's limits on TTFT and TPOT. The first is the one that is calibrated.
WORKLOADS = [(900, 240, 1, 0.04), (300, 80, 0.3, 0.025), (2700, 720, 3, 0.04), (2700, 80, 2, 0.08)]


@dataclasses.dataclass(frozen=True)
class SimulatedGpu(Gpu):
    max_num_seqs: int = 128
    noise: float = 0

    def step_s(self, prefill, decoding, context):
        padded = decoding if decoding < 8 else -(-decoding // 8) * 8
        memory_ms = STEP_MS["step_ms"] + STEP_MS["context_ms"] * (context + prefill)
        return (max(memory_ms, STEP_MS["prefill_ms"] * (prefill + padded)) + STEP_MS["decode_ms"] * padded) / 1000


def true_capacity(inputs, outputs, ttft_s, tpot_s, guess):
    """In vLLM, planning ahead and HTTP add 30 ms to TTFT, and the chat template's first block is always cached."""
    case = Case(SimulatedGpu(), {"ttft": ttft_s - 0.03, "tpot": tpot_s}, inputs - 16, outputs)
    return case.true_capacity(50_000, guess / 1.15, guess * 1.15)


def lengths(inputs, outputs):
    return "--input-tokens", inputs, "--output-tokens", outputs


def calibrate(*target):
    (run,) = run_labctl("calibrate", *target)["runs"]
    result = run["calibration"]
    limits = {name: result["model"][name] for name in ("max_num_seqs", "max_num_batched_tokens", "cache_tokens")}
    print(f"Calibrated in {result['seconds']:.0f} s: {limits}", result["problem"] or "", flush=True)
    return run["path"]


def compare_latencies(calibration, target, workload, *load):
    (measured,) = run_labctl("bench", *target, *workload, *load, "--duration", 60)["runs"][0]["points"]
    (predicted,) = run_labctl("estimate", "--from", calibration, *workload, *load)["options"]
    errors = (f"{name} {predicted[f'{name}_ms'] / measured[f'{name}_ms']['p50'] - 1:+.1%}" for name in ("tpot", "ttft"))
    print(" ", *workload, *load, "median", *errors, *measured["problems"], flush=True)


def on_vllm():
    with vllm.serving(vllm.small_model(), *ARGUMENTS, **STEP_MS) as server:
        target = "--model", "m", "--url", server.url
        calibration = calibrate(*target, *lengths(*WORKLOADS[0][:2]))
        for inputs, outputs, ttft_s, tpot_s in WORKLOADS[1:]:
            workload, slo = lengths(inputs, outputs), f"ttft={ttft_s}s,tpot={tpot_s}s"
            before_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            (option,) = run_labctl("estimate", "--from", calibration, *workload, "--slo", slo)["options"]
            cpu_s, per_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before_s, option["capacity_per_s"]
            truth = true_capacity(inputs, outputs, ttft_s, tpot_s, per_s)
            print(
                f"{inputs} in, {outputs} out: capacity {per_s:.3g}, {per_s / truth - 1:+.1%}, in {cpu_s:.1f} s of CPU"
            )
            compare_latencies(calibration, target, workload, "--concurrency", 12)


def size_on_vllm():
    with vllm.serving(vllm.small_model(), *ARGUMENTS, **STEP_MS) as server:
        for inputs, outputs, ttft_s, tpot_s in WORKLOADS:
            options = *lengths(inputs, outputs), "--slo", f"ttft={ttft_s}s,tpot={tpot_s}s"
            result = run_labctl("size", "--model", "m", "--url", server.url, *options)
            truth = true_capacity(inputs, outputs, ttft_s, tpot_s, result["options"][0]["capacity_per_s"])
            print_sizing(f"{inputs} in, {outputs} out", truth, result)


def on_llamacpp():
    target = "--model", MODEL, "--gpu", "local", "--set", "max_num_seqs=8", "--set", "threads=1"
    calibration = calibrate(*target, *lengths(150, 48))
    for inputs, outputs in ((50, 16), (450, 144)):
        compare_latencies(calibration, target, lengths(inputs, outputs), "--concurrency", 4)


if __name__ == "__main__":
    parts = {"vllm": on_vllm, "vllm_size": size_on_vllm, "llamacpp": on_llamacpp}
    for name in sys.argv[1:] or parts:
        parts[name]()
