"""`size` against servers whose true capacity is known.

python -m benchmarks.sizing [engines] [probes] [real] [aiperf]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from labctl.measure.tools.aiperf import AiPerf
from labctl.models.hub import TOKENIZER_FILES, find
from labctl.studies.size.capacity_search import SearchGoal
from labctl.studies.size.model_search import search_capacity
from tests.small_models import MODEL
from tests.standins.server import Running
from tests.standins.simulated import Case, Slots
from tests.standins.virtual_engine import Gpu, VirtualServer

FOLDER = tempfile.TemporaryDirectory()
ENGINES, SEARCHES = 10, 2
QUEUES = {
    "2 slots, TTFT": Case(Slots(2, 0.1, 0.015, noise=0.4), {"ttft": 1.5}),
    "6 slots, TTFT": Case(Slots(6, 0.02, 0.003, noise=0.4), {"ttft": 0.25}),
    "24 slots, varied lengths, TTFT": Case(Slots(24, 0.04, 0.012, noise=0.3), {"ttft": 0.3}, spread=0.3),
    "128 slots, e2e at p99": Case(Slots(128, 0.03, 0.007, noise=0.2), {"e2e": 0.6}, percentile=99),
}
# The stand-in server's settings, the answers' length, the limit on TTFT, and the truth if `Slots` does not give it.
REAL = {
    "16 slots": ({"slots": 16, "ttft_s": 0.05, "gap_s": 0.008}, 32, 0.2, None),
    "20 s requests": ({"slots": 20, "ttft_s": 0.4, "gap_s": 0.04}, 500, 3, None),
    "slows by half after 60 s": ({"slots": 48, "ttft_s": 0.05, "gap_s": 0.008, "slows": (60, 1.5)}, 32, 0.3, None),
    "stalls for 2 s in 20": ({"slots": 16, "ttft_s": 0.05, "gap_s": 0.008, "stalls": (20, 2)}, 32, 0.3, 0),
    # With 95% accepted, by Erlang's loss formula for 20 places that are each held for 1 s.
    "20 requests a second at most": ({"ttft_s": 0.05, "gap_s": 0.008, "most_per_s": 20}, 32, 0.3, 15.25),
}


def random_engine(rng):
    """A GPU, a workload whose lone requests take 1 to 30 s, and an SLO that a lone request meets."""

    def between(low, high):
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    weights_s = between(0.006, 0.04)
    gpu = Gpu(
        weights_s=weights_s,
        context_token_s=weights_s / between(60_000, 400_000),
        token_s=weights_s / between(80, 300),
        max_num_seqs=int(rng.choice([32, 128, 256])),
        max_num_batched_tokens=int(rng.choice([1024, 2048, 8192])),
        cache_tokens=int(between(30_000, 400_000)),
    )
    inputs, outputs = round(between(200, 4000)), round(between(1, 30) / weights_s)
    slo = {"ttft": (gpu.token_s * inputs + 2 * weights_s) * between(4, 20), "tpot": weights_s * between(1.5, 4)}
    return Case(gpu, slo, inputs, outputs, rng.choice([0, 0.25]))


def print_totals(name, rows):
    errors, held, seconds = np.array(rows).T
    print(f"{name}: {(abs(errors) <= 0.05).sum()} of {len(rows)} within 5%, {held.sum():.0f} hold the truth,", end=" ")
    print(f"median error {np.median(abs(errors)):.1%}, worst {abs(errors).max():.1%};", end=" ")
    print(f"median {np.median(seconds):.0f} s, {(seconds <= 180).sum()} within 180 s, longest {seconds.max():.0f} s")


def row_of(capacity, truth):
    low, high = capacity.interval
    return (capacity.per_s or 0) / truth - 1, (low or 0) <= truth <= (high or 0), capacity.seconds


def engines(seed=2027):
    """Random engines on a virtual clock, whose step time has a shape that the model lacks."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(ENGINES):
        case = random_engine(rng)
        found = [search_capacity(VirtualServer(case, each), SearchGoal(case.slo))[0] for each in range(SEARCHES)]
        guess = np.median([each.per_s for each in found])
        truth = case.true_capacity(40_000, guess / 1.1, guess * 1.1)
        rows += [row_of(each, truth) for each in found]
        lone_s = case.output_tokens * case.server.weights_s
        print(f"{lone_s:4.0f} s requests, {truth:6.2f}/s:", end="")
        for each, (error, held, seconds) in zip(found, rows[-SEARCHES:], strict=True):
            print(f"  {error:+6.1%}{' ' if held else '!'} {seconds:3.0f} s {each.basis:8}", end="")
        print(flush=True)
    print_totals("All", rows)


def probes():
    """Queues with a random pace, which no model describes."""
    for name, case in QUEUES.items():
        truth, goal = case.true_capacity(), SearchGoal(case.slo, case.percentile)
        print_totals(name, [row_of(search_capacity(VirtualServer(case, seed), goal)[0], truth) for seed in range(10)])


def run_labctl(*arguments):
    """Returns the command's JSON. Its runs are in a folder that lasts as long as this program."""
    command = [sys.executable, "-m", "labctl", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, cwd=FOLDER.name, stdout=subprocess.PIPE).stdout)


def print_sizing(name, truth, result):
    (option,), capacity = result["options"], result["runs"][0]["capacity"]
    records = Path(result["runs"][0]["path"], "records").iterdir()
    load_s = sum(pq.read_table(each)["end_s"].to_numpy().max() for each in records)
    low, high = (each or 0 for each in option["capacity_interval"])
    print(f"{name}: true {truth:.3g}, found {option['capacity_per_s'] or 0:.3g} ({low:.3g} to {high:.3g})", end=" ")
    print(
        f"by {capacity['basis']} in {load_s:.0f} s under load",
        option["problem"] or "",
        *capacity["notes"],
        flush=True,
    )


def real(names=tuple(REAL)):
    """In real time, against the server of known timings."""
    for name in names:
        config, outputs, limit_s, truth = REAL[name]
        if truth is None:
            pace = config.get("slows", (0, 1))[1]
            slots = Slots(config["slots"], pace * config["ttft_s"], pace * config["gap_s"])
            truth = Case(slots, {"ttft": limit_s}, 64, outputs).true_capacity()
        with Running(**config, keep_bodies=False) as server:
            options = f"--model m --url {server.url} --slo ttft={limit_s}s --input-tokens 64 --output-tokens {outputs}"
            print_sizing(name, truth, run_labctl("size", *options.split()))


def aiperf():
    config, _, limit_s, _ = REAL["16 slots"]
    with Running(**config, keep_bodies=False) as server:
        search_with_aiperf(server, limit_s)


def search_with_aiperf(server, limit_s):
    tool = AiPerf(print)
    options = f"""profile --model m --url {server.url} --endpoint-type chat --streaming --isl 57 --osl 32
        --tokenizer {find(MODEL).fetch(TOKENIZER_FILES)} --use-server-token-count --no-gpu-telemetry
        --no-server-metrics --ui-type none
        --search-space phases.profiling.rate:1,200:int --search-planner monotonic-sla --benchmark-duration 20
        --request-rate 1
        --search-metric request_throughput --search-direction maximize --search-max-iterations 30
        --search-sla time_to_first_token:p95:lt:{limit_s * 1000}"""
    with tempfile.TemporaryDirectory() as folder:
        began_s = time.monotonic()
        subprocess.run([tool.program, *options.split()], cwd=folder, env=tool.environment(), check=True)
        print(f"AIPerf took {time.monotonic() - began_s:.0f} s")
        print(json.loads(next(Path(folder).rglob("search_history.json")).read_bytes()).get("boundary_summary"))


if __name__ == "__main__":
    for name in sys.argv[1:] or ["engines", "probes", "real"]:
        globals()[name]()
