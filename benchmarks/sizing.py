"""`size` against servers whose true capacity is known.

python -m benchmarks.sizing [virtual] [drawn] [real] [aiperf]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from labctl.measure.tools.aiperf import AiPerf
from labctl.models.hub import TOKENIZER_FILES, find
from labctl.studies.size.capacity_search import SearchGoal, find_capacity
from tests.small_models import MODEL
from tests.standins.server import Running
from tests.standins.simulated import Batching, Case, Slots, VirtualClock

RUNS = 30
CASES = {
    "2 slots, TTFT": Case(Slots(2, 0.1, 0.015), {"ttft": 1.5}),
    "6 slots of random pace, TTFT": Case(Slots(6, 0.02, 0.003, noise=0.4), {"ttft": 0.25}),
    "24 slots, varied lengths, TTFT": Case(Slots(24, 0.04, 0.012), {"ttft": 0.3}, spread=0.5),
    "32 slots, a loose TTFT": Case(Slots(32, 0.1, 0.01), {"ttft": 3}),
    "128 slots, e2e at p99": Case(Slots(128, 0.03, 0.007), {"e2e": 0.35}, percentile=99),
    "batching, long answers, TPOT": Case(Batching(0.025, 4e-4, 1e-4), {"ttft": 1, "tpot": 0.05}, 800, 160),
    "batching, TPOT": Case(Batching(0.008, 2e-4, 8e-6), {"ttft": 0.5, "tpot": 0.022}, spread=0.25),
    "batching, TPOT alone": Case(Batching(0.004, 3e-5, 2e-6), {"tpot": 0.012}, 400, 40),
    "batching, long prompts, TTFT": Case(Batching(0.006, 3e-5, 1.5e-5), {"ttft": 0.12, "tpot": 0.08}, 700, 20, 0.4),
    "batching, few slots, both": Case(Batching(0.007, 1.5e-4, 1e-5, 48), {"ttft": 0.25, "tpot": 0.03}, spread=0.5),
}
# The stand-in server's settings, and the limit on TTFT.
REAL = [((16, 0.05, 0.008), 0.2), ((40, 0.1, 0.02), 0.4), ((64, 0.03, 0.005), 0.1)]


def virtual():
    print(f"{'':34}capacity  within 5%  holds truth  median error  median s  longest s")
    for name, case in CASES.items():
        truth = case.true_capacity()
        result = [
            find_capacity(VirtualClock(case, seed), SearchGoal(case.slo, case.percentile)) for seed in range(RUNS)
        ]
        errors, seconds = np.abs([each.per_s / truth - 1 for each in result]), [each.seconds for each in result]
        held = sum(each.interval[0] <= truth <= each.interval[1] for each in result)
        print(f"{name:34}{truth:8.1f}{(errors <= 0.05).sum():8}/{RUNS}{held:10}/{RUNS}", end="")
        print(f"{np.median(errors):14.1%}{np.median(seconds):10.0f}{max(seconds):11.0f}", flush=True)


def drawn():
    """One search on each of 60 random servers, none of which was used to develop the search."""
    rng, rows = np.random.default_rng(2027), []

    def between(low, high):
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    while len(rows) < 60:
        if len(rows) % 2:
            server = Slots(round(between(2, 200)), between(0.02, 0.15), between(0.003, 0.02), rng.choice([0, 0.2]))
        else:
            server = Batching(between(0.004, 0.02), between(3e-5, 4e-4), between(3e-6, 5e-5), round(between(32, 256)))
        lone = VirtualClock(Case(server, {}), 0).send_one_at_a_time(1)
        slo = {"ttft": lone.ttft_s[0] + lone.e2e_s[0] * between(0.3, 3), "tpot": lone.tpot_s[0] * between(1.8, 4)}
        case = Case(server, slo, spread=rng.choice([0, 0.3]))
        if 2 <= (truth := case.true_capacity(200_000)) <= 500:
            result = find_capacity(VirtualClock(case, len(rows)), SearchGoal(case.slo))
            quick = truth >= 40 and lone.e2e_s[0] < 1
            rows.append(
                (
                    abs(result.per_s / truth - 1),
                    result.interval[0] <= truth <= result.interval[1],
                    result.seconds * quick,
                )
            )
    errors, held, seconds = np.array(rows).T
    print(f"60 drawn: {(errors <= 0.05).sum()} within 5%, {held.sum():.0f} hold the truth, median error", end=" ")
    print(f"{np.median(errors):.1%}; from 40 requests/s, at most {seconds.max():.0f} s")


def servers():
    for (slots, ttft_s, gap_s), limit_s in REAL:
        with Running(slots=slots, ttft_s=ttft_s, gap_s=gap_s, keep_bodies=False) as server:
            yield server, limit_s, Case(Slots(slots, ttft_s, gap_s), {"ttft": limit_s}).true_capacity()


def real():
    for server, limit_s, truth in servers():
        with tempfile.TemporaryDirectory() as folder:
            command = (
                f"size --model m --url {server.url} --slo ttft={limit_s}s --input-tokens 64 --output-tokens 32 --json"
            )
            began_s = time.monotonic()
            result = subprocess.run([sys.executable, "-m", "labctl", *command.split()], cwd=folder, capture_output=True)
        (option,) = json.loads(result.stdout)["options"]
        low, high = option["capacity_interval"]
        print(f"true {truth:.1f}: {option['capacity_per_s']:.1f} ({low:.1f} to {high:.1f})", end=" ")
        print(f"in {time.monotonic() - began_s:.0f} s", option["problem"] or "", flush=True)


def aiperf():
    server, limit_s, _ = next(first := servers())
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
    first.close()


if __name__ == "__main__":
    for name in sys.argv[1:] or ["virtual", "drawn", "real"]:
        globals()[name]()
