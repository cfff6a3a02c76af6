"""`labctl tune`: the engine settings that carry the most load under an SLO."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Self

from labctl.engines import engine_of
from labctl.spec import search_space
from labctl.spec.base import Section, option
from labctl.spec.load import ConversationOptions
from labctl.spec.value_types import MAX_GPUS, Positive, Seconds, one_of, whole_number
from labctl.studies.study_types import ENGINE_START_S, SearchStudy
from labctl.studies.tune import space_parts

if TYPE_CHECKING:
    from labctl.cluster.current_step import Step
    from labctl.cluster.workflow import Branch
    from labctl.core.progress import Progress
    from labctl.core.results import Run
    from labctl.lab.config import Lab
    from labctl.measure.experiment import Experiment
    from labctl.serving.server import Site
    from labctl.studies.size.capacity_search import SearchGoal
    from labctl.studies.summary import StudySummary

DEFAULT_TRIALS = 20
# Measuring the best trial and the defaults again takes about as long as this many trials.
REMEASURE_TRIALS = 4
# A predicted gain of less than this share is not worth a start of the engine, because no trial could confirm it.
NOISE = 0.03
# Under a time limit a trial gets the first share of it, or up to the second if it needs that to calibrate in this time.
_TRIAL_SHARE, _LARGEST_TRIAL_SHARE, _CALIBRATED_TRIAL_S = 1 / 16, 1 / 8, 120
# With more trials at once, each learns less from the others.
_MOST_WORKERS = 4
_OBJECTIVES = ("cost", "capacity")


class Tune(SearchStudy, ConversationOptions):
    name = command = "tune"

    time_limit: Seconds | None = option(Section.SEARCH, "TIME", "How long the whole search may take.")
    budget: Positive | None = option(Section.SEARCH, "AMOUNT", "Stop before the GPUs cost more than this.")
    space: search_space.Space = option(
        Section.SEARCH, "FILE", "The settings to try, as YAML. [the engine's usual ones]", default={}
    )
    objective: Annotated[str, one_of(*_OBJECTIVES)] = option(
        Section.SEARCH,
        "KIND",
        "cost: the most capacity per GPU; capacity: the most per engine. [cost]",
        default="cost",
        choices=_OBJECTIVES,
    )
    trials: Annotated[int, whole_number(1, 1000)] | None = option(
        Section.SEARCH, "N", f"The most settings to measure. [{DEFAULT_TRIALS}, or as the time or budget allows]"
    )
    trial_time: Seconds | None = option(
        Section.SEARCH, "TIME", "How long a trial sends load. Under 60s, nothing is simulated. [30s to 200s]"
    )
    parallel: Annotated[int, whole_number(1, MAX_GPUS)] | None = option(
        Section.CLUSTER,
        "N",
        f"Trials that run at once, for each model and GPU. [up to {_MOST_WORKERS}]",
        cluster_only=True,
    )

    def run(self, experiment: "Experiment") -> None:
        from labctl.studies.tune import trials

        with experiment.catching_errors():
            trials.run_search(self, experiment)
        if experiment.has_new_results:
            trials.write_results(self, experiment)

    def run_branch(self, step: "Step", branch: "Branch", site: "Site", progress: "Progress") -> "Experiment | None":
        from labctl.studies.tune import trials

        if not branch.part:
            return super().run_branch(step, branch, site, progress)
        pointer = step.folder / f"{branch.run_key}.run"
        trials.run_as_extra_worker(self, self.experiment_on(site, progress), pointer, branch.part)
        return None

    def branches_to_rerun(self, unfinished: "Sequence[Branch]") -> "list[Branch]":
        """An extra worker that failed does not spoil the search."""
        return super().branches_to_rerun([branch for branch in unfinished if not branch.part])

    @property
    def outline(self) -> str:
        return "a search for the best settings"

    def with_cluster_defaults(self, lab: "Lab") -> Self:
        from labctl.lab.config import Gpu

        pools = [lab.gpus.get(name, Gpu()) for name in self.gpu]
        engine = engine_of(self)
        usual = engine.default_space(min(min(pool.per_node, pool.max_count) for pool in pools))
        space = self.space or search_space.without(usual, engine.fixed_by(self.set))
        spec = super().with_cluster_defaults(lab).changed(space=space)
        room = max(pool.max_count for pool in pools) // engine.most_gpus_per_replica(spec)
        # Simulated settings are tried one after the other, because each trial needs the calibration of the last.
        groups = space_parts.listed(space_parts.split(spec.space, engine.simulated_settings)[1])
        at_once = len(groups) if groups and self.trial_goal.calibrates else _MOST_WORKERS
        return spec.changed(parallel=self.parallel or max(1, min(room, at_once, self.trials or room, _MOST_WORKERS)))

    @property
    def trial_goal(self) -> "SearchGoal":
        """A trial gets a third of the default time and half the precision, and does not watch for a slowdown."""
        from labctl.studies.size.capacity_search import SHORTEST_MODEL_LIMIT_S, SearchGoal

        limit_s = self.trial_time
        if self.time_limit and not limit_s:
            limit_s = self.time_limit * _TRIAL_SHARE
            if (longest_s := self.time_limit * _LARGEST_TRIAL_SHARE) >= SHORTEST_MODEL_LIMIT_S:
                limit_s = max(limit_s, min(longest_s, _CALIBRATED_TRIAL_S))
        return SearchGoal(
            self.slo, self.percentile, limit_s, precision=0.08, time_factor=1 / 3, always_bracket=True, watch_s=0
        )

    def time_per_model_s(self, trace_s: float | None) -> float:
        from labctl.studies.size.capacity_search import LONGEST_S

        trials = (self.trials or DEFAULT_TRIALS) + REMEASURE_TRIALS
        return 3 * ENGINE_START_S + (self.time_limit or trials * (ENGINE_START_S / 3 + (self.trial_time or LONGEST_S)))

    def figures(self, run: "Run", label: str) -> list[str]:
        return [f"{label}: {summary.lines[0]}"] if (summary := self.summary(run)) else []

    def summary(self, run: "Run") -> "StudySummary | None":
        from labctl.studies.tune.tune_summary import summarise_tuning

        return summarise_tuning(run) if run.tuning else None
