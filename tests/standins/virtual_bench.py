"""Runs the trials of a tuning on a virtual clock."""

from labctl.studies.size.capacity_search import find_capacity
from labctl.studies.tune.tuner import trial_goal
from tests.standins.simulated import VirtualClock


class VirtualBench:
    """Runs a tuner's trials. `case_of` gives the case that some settings make, or raises CrashError."""

    def __init__(self, case_of, seed=0, start_s=60):
        self.case_of, self.seed, self.start_s, self.now_s = case_of, seed, start_s, 0.0
        self.started = []

    def gpus(self, settings):
        return settings.get("tensor_parallel_size", 1)

    def capacity(self, settings, to_beat, final):
        self.started.append(settings)
        self.now_s += self.start_s
        case = self.case_of(settings)
        clock = VirtualClock(case, [self.seed, final])
        found = find_capacity(clock, trial_goal(case.slo, case.percentile, None, to_beat, final))
        self.now_s += found.seconds
        return found
