"""`tune` against engines whose best settings are known.

python -m benchmarks.tuning
"""

import itertools
import tempfile
from pathlib import Path

from labctl.core.errors import CrashError
from labctl.core.results import Tuning
from labctl.spec.search_space import Dimension
from labctl.studies.tune import DEFAULT_TRIALS
from labctl.studies.tune.journal import Journal
from labctl.studies.tune.tuner import Budget, Tuner
from tests.standins.simulated import Batching, Case
from tests.standins.virtual_bench import VirtualBench

GRID = {
    "max_num_seqs": [16, 32, 64, 128, 256, 512],
    "max_num_batched_tokens": [512, 1024, 2048, 4096, 8192, 16384],
    "gpu_memory_utilization": [0.8, 0.85, 0.9, 0.95],
}


def engine(slo, inputs, outputs, room):
    """A simulated engine whose cache holds up to `room` requests. It crashes if its settings need too much memory."""

    def case_of(settings):
        seqs, tokens, share = ({**dict(zip(GRID, (256, 2048, 0.9), strict=True)), **settings}[name] for name in GRID)
        if share + tokens / 200_000 > 1:
            raise CrashError("out of memory")
        held = int(room * (share - 0.7 - tokens / 400_000) / 0.3)
        return Case(Batching(0.012, 1.5e-4, 3e-5, min(seqs, held), tokens), slo, inputs, outputs, 0.3)

    return case_of


def tune():
    engines = {
        "TPOT-bound": engine({"ttft": 2, "tpot": 0.03}, 600, 60, 300),
        "cache-bound": engine({"ttft": 0.5, "tpot": 0.1}, 300, 80, 60),
        "long prompts": engine({"ttft": 0.8, "tpot": 0.06}, 2500, 30, 200),
    }
    space = {name: Dimension(low=each[0], high=each[-1], log=True) for name, each in GRID.items()}
    space["gpu_memory_utilization"] = Dimension(low=0.8, high=0.95, step=0.05)
    print("engine        defaults/best  within 5%  worst  share of the grid's time")
    for name, case_of in engines.items():
        grid, measured = VirtualBench(case_of), []
        for values in itertools.product(*GRID.values()):
            try:
                settings = dict(zip(GRID, values, strict=True))
                measured.append((grid.capacity(settings, None, final=False).per_s or 0, values))
            except CrashError:
                continue

        def truth(settings, case_of=case_of):
            return case_of(settings).true_capacity(60_000)

        best = max(truth(dict(zip(GRID, values, strict=True))) for _, values in sorted(measured)[-6:])
        shares, times = [], []
        for seed in range(10):
            with tempfile.TemporaryDirectory() as folder:
                tuner = Tuner(
                    VirtualBench(case_of, seed), Journal(Path(folder), space, seed * 1000), True, lambda _: None
                )
                tuner.search(Budget(trials=DEFAULT_TRIALS).allows)
                tuner.remeasure(result := Tuning(trials=tuner.journal.trials()))
            shares.append(truth(result.best_settings) / best)
            times.append(tuner.runner.now_s / grid.now_s)
        within = sum(share >= 0.95 for share in shares)
        print(f"{name:14}{truth({}) / best:13.0%}{within:8}/10{min(shares):7.0%}{max(times):10.0%}", flush=True)


if __name__ == "__main__":
    tune()
