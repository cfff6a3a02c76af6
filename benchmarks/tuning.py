"""`tune` against a step-by-step engine whose step time has a shape that the simulator lacks.

python -m benchmarks.tuning [CASE ...]
"""

import dataclasses
import functools
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np

from labctl.core.errors import CrashError
from labctl.engines import ENGINES
from labctl.studies.tune import DEFAULT_TRIALS
from tests.standins.simulated import Case
from tests.standins.virtual_bench import DEFAULTS, simulating_tuner, tuned
from tests.standins.virtual_engine import Gpu

SEEDS = 3
# The true best is sought among all of these. They include values that the tuner's own grid lacks.
GRID = {
    "gpu_memory_utilization": [0.95, 0.9],
    "max_num_batched_tokens": [512, 768, 1024, 1536, 2048, 4096, 8192, 16384],
    "max_num_seqs": [512, 256, 181, 128, 108, 91, 76, 64, 54, 45, 38, 32, 27, 23, 19, 16],
}
REQUESTS = 15_000


@dataclasses.dataclass(frozen=True, eq=False)
class Engine:
    case: Case
    # The share of the GPU's memory that the weights take. Each token of a batch and each slot take a little more.
    weights_share: float
    # It crashes if it is given more than this share, with the memory of its batch.
    crashes_above: float = 2
    # Whether the GPU's memory and the model's config are known, which gives an estimate of the cache.
    is_known: bool = True

    def cache_tokens(self, settings):
        seqs, tokens, share = ((DEFAULTS | settings)[name] for name in DEFAULTS)
        free_share = share - self.weights_share - tokens / 400_000 - seqs / 50_000
        return int(self.case.server.cache_tokens * free_share / (0.89 - self.weights_share))

    def estimate(self, settings):
        """It is off by a tenth."""
        return 1.1 * self.cache_tokens(settings) if self.is_known else None

    def case_of(self, settings):
        seqs, tokens, share = ((DEFAULTS | settings)[name] for name in DEFAULTS)
        if share + tokens / 200_000 > self.crashes_above or self.cache_tokens(settings) <= 0:
            raise CrashError("out of memory")
        limits = {"max_num_seqs": seqs, "max_num_batched_tokens": tokens, "cache_tokens": self.cache_tokens(settings)}
        return dataclasses.replace(self.case, server=dataclasses.replace(self.case.server, **limits))


SMALL = Gpu(weights_s=0.005, context_token_s=4e-8, token_s=2e-5, cache_tokens=300_000)
ENGINES_TO_TUNE = {
    "tpot": Engine(Case(SMALL, {"ttft": 1, "tpot": 0.012}, 600, 100, 0.3), 0.3),
    "cache": Engine(Case(Gpu(), {"ttft": 5, "tpot": 0.08}, 1000, 1300, 0.3), 0.75, is_known=False),
    "prompts": Engine(Case(Gpu(cache_tokens=150_000), {"ttft": 4, "tpot": 0.06}, 4000, 60, 0.3), 0.5),
    "crash": Engine(Case(Gpu(cache_tokens=24_000), {"ttft": 1, "tpot": 0.026}, 800, 300, 0.3), 0.8, 0.94),
    "no-gain": Engine(Case(Gpu(cache_tokens=200_000), {"ttft": 0.5, "tpot": 0.1}, 500, 150, 0.3), 0.4),
}


def sustains(case, rate, count):
    timings = case.timings(case.requests(rate, count, np.random.default_rng(1)), 2)
    missed = np.any([timings.latencies_s[name] > limit for name, limit in case.slo.items()], axis=0)
    return 100 * (1 - missed.mean()) >= case.percentile


@functools.cache
def true_capacity(engine, *values):
    """Of the settings with these values, in the order of `DEFAULTS`."""
    case, rate = engine.case_of(dict(zip(DEFAULTS, values, strict=True))), 0.2
    while sustains(case, 1.2 * rate, REQUESTS // 30):
        rate *= 1.2
    while not sustains(case, rate, REQUESTS):
        rate /= 1.1
    for step in (1.08, 1.04, 1.02, 1.01, 1.005):
        while sustains(case, step * rate, REQUESTS):
            rate *= step
    return rate


def truth(engine, settings):
    return true_capacity(engine, *(DEFAULTS | settings).values())


def true_best(engine):
    """Only settings that sustain more than the best so far get a search of their own."""
    best = truth(engine, {})
    for values in itertools.product(*GRID.values()):
        settings = dict(zip(GRID, values, strict=True))
        try:
            case = engine.case_of(settings)
        except CrashError:
            continue
        if sustains(case, 0.98 * best, REQUESTS // 8) and sustains(case, 1.015 * best, REQUESTS):
            best = max(best, truth(engine, settings))
    return best


def main(names):
    space = ENGINES["vllm"].default_space(gpus=1)
    print(f"{'':10} request  defaults  within 5%  worst  starts         simulated  minutes")
    for name in names:
        engine, results, seconds = ENGINES_TO_TUNE[name], [], []
        for seed in range(SEEDS):
            with tempfile.TemporaryDirectory() as folder:
                tuner = simulating_tuner(Path(folder), engine.case_of, space, seed, estimate=engine.estimate)
                results.append(tuned(tuner, trials=DEFAULT_TRIALS))
            seconds.append(tuner.runner.now_s)
        found = [truth(engine, each.best_settings) for each in results]
        best, defaults = max(true_best(engine), *found), truth(engine, {})
        case, starts = engine.case, ",".join(str(each.engine_starts) for each in results)
        request_s = case.timings(case.requests(defaults, 2000, np.random.default_rng(1)), 2).e2e_s.mean()
        print(
            f"{name:10}{request_s:6.1f} s{defaults / best:10.0%}{sum(each >= 0.95 * best for each in found):9}/{SEEDS}"
            f"{min(found) / best:7.0%}  {starts:15}{np.median([each.simulated for each in results]):9.0f}"
            f"{max(seconds) / 60:9.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:] or ENGINES_TO_TUNE)
