"""Runs the trials of a tuning on a virtual clock."""

from labctl.simulate.capacity import Traffic
from labctl.studies.size.model_search import search_capacity
from labctl.studies.tune import Tune
from labctl.studies.tune.journal import Journal
from labctl.studies.tune.planner import Planner
from labctl.studies.tune.predictor import TuningTarget
from labctl.studies.tune.tuner import Budget, Tuner
from tests.standins.virtual_engine import VirtualServer

DEFAULTS = {"max_num_seqs": 256, "max_num_batched_tokens": 2048, "gpu_memory_utilization": 0.9}


def trial_goal(slo, **options):
    return Tune.restore({"slo": slo, "percentile": 95, "time_limit": None, "trial_time": None} | options).trial_goal


class VirtualBench:
    """`case_of` gives the case that some settings make, or raises CrashError."""

    def __init__(self, case_of, seed=0, start_s=60, defaults=None):
        self.case_of, self.seed, self.start_s, self.now_s = case_of, seed, start_s, 0.0
        self.defaults, self.started = defaults or {}, []

    def gpus(self, settings):
        return settings.get("tensor_parallel_size", 1)

    def capacity(self, settings, goal, final):
        self.started.append(settings)
        self.now_s += self.start_s
        server = VirtualServer(self.case_of(settings), 2 * self.seed + final, settings=self.defaults | settings)
        found = search_capacity(server, goal)
        self.now_s += float(server.now_s)
        return found


def simulating_tuner(folder, case_of, space, seed=0, defaults=DEFAULTS, estimate=lambda _: None, **options):
    """A tuner of an engine that has vLLM's scheduler settings."""
    case, bench = case_of({}), VirtualBench(case_of, seed, defaults=defaults)
    traffic = Traffic(VirtualServer(case, seed).source)
    planner = Planner(space, TuningTarget(defaults, list(DEFAULTS), traffic, case.slo, 95, estimate))
    return Tuner(bench, Journal(folder, space, seed), planner, trial_goal(case.slo, **options), True, lambda _: None)


def tuned(tuner, **budget):
    tuner.search(Budget(**budget).allows)
    tuner.remeasure(found := tuner.so_far())
    return found
