"""`labctl size`: the capacity of one replica under an SLO, and the cheapest way to serve a load."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from labctl.core.errors import InputError
from labctl.spec.base import Section, internal, option
from labctl.spec.load import ConversationOptions, Rates
from labctl.spec.request_content import AnyRequestOptions
from labctl.spec.target import MetricsUrlOption
from labctl.spec.value_types import Seconds
from labctl.spec.variants import variants_of
from labctl.studies.bench import Bench
from labctl.studies.quality.options import AgreementOptions
from labctl.studies.study_types import DRAIN_S, ENGINE_START_S, Conclusion, SearchStudy

if TYPE_CHECKING:
    from labctl.cluster.current_step import Step
    from labctl.core.progress import Progress
    from labctl.core.results import Run
    from labctl.measure.experiment import Experiment
    from labctl.spec.variants import Misfit
    from labctl.studies.summary import StudySummary

# Each failed confirmation adds a replica, which may also make another GPU the cheapest.
MAX_CONFIRMATIONS = 3


class Size(SearchStudy, AgreementOptions, ConversationOptions, AnyRequestOptions, MetricsUrlOption):
    name = command = "size"
    shows_each_run = False

    time_limit: Seconds | None = option(
        Section.SEARCH, "TIME", "The most time under load on each GPU. [about 3m; more if no model fits]"
    )
    rate: Rates = option(Section.LOAD, "R", "The requests per second that must be served.", default=[], repeatable=True)

    def check(self) -> None:
        super().check()
        if len(self.rate) > 1:
            raise InputError("size takes one --rate: the load that must be served")

    def run(self, experiment: "Experiment") -> None:
        from labctl.studies.size.capacity_search import SearchGoal
        from labctl.studies.size.probes import measure_capacity

        run = experiment.run
        if run.capacity and (run.quality or not self.scores_quality):
            return
        with experiment.catching_errors(), experiment.load_tester() as tester:
            if not run.capacity:
                goal = SearchGoal(self.slo, self.percentile, self.time_limit)
                run.capacity, run.calibration = measure_capacity(tester, goal, store_in=experiment)
                experiment.save()
            if self.scores_quality:
                from labctl.studies.quality.scoring import score

                score(self, experiment, tester.server)
        if experiment.has_new_results:
            from labctl.store import run_plots
            from labctl.studies.size.capacity_plot import capacity

            run_plots.save(capacity([run]), experiment.path / "plots" / "capacity.png")

    @property
    def outline(self) -> str:
        return "a search for the capacity"

    def time_per_model_s(self, trace_s: float | None) -> float:
        from labctl.studies.size.capacity_search import LONGEST_S

        starts_s = (1 + MAX_CONFIRMATIONS) * (ENGINE_START_S + DRAIN_S)
        return starts_s + 4 * (self.time_limit or LONGEST_S) + self.scoring_time_s

    @property
    def has_final_step(self) -> bool:
        return bool(self.gpu)

    def final_step(self, step: "Step", progress: "Progress") -> None:
        from labctl.studies.size.confirmation import confirm_recommendation

        confirm_recommendation(self, step, progress)

    def figures(self, run: "Run", label: str) -> list[str]:
        from labctl.core.formatting import figure

        return [f"{label}: {figure(run.capacity.per_s)} requests/s within the SLO"] if run.capacity else []

    def summary(self, run: "Run") -> "StudySummary | None":
        return self.conclude([run]).summary

    def conclude(self, runs: "Sequence[Run]", misfits: "Sequence[Misfit]" = ()) -> Conclusion:
        """Each workload gets a recommendation of its own, because their capacities cannot be compared."""
        from msgspec.structs import replace

        if len(workloads := self.workloads) == 1:
            return self._conclude_workload(runs, misfits)
        parts = [
            self._conclude_workload(
                [run for run in runs if run.workload == name], [each for each in misfits if each.workload == name]
            )
            for name in workloads
        ]
        document = {
            "sizings": [
                replace(each.document, workload=name, runs=[]) for name, each in zip(workloads, parts, strict=True)
            ],
            "runs": runs,
        }
        return Conclusion(document, exit_status=max(each.exit_status for each in parts), parts=parts)

    @property
    def workloads(self) -> list[str | None]:
        """Their names, as in `Run.workload`."""
        return list(dict.fromkeys(each.spec.workload for each in variants_of(self))) if self.vary else [self.workload]

    def _conclude_workload(self, runs: "Sequence[Run]", misfits: "Sequence[Misfit]") -> Conclusion:
        from labctl.studies.size.recommendation import Candidate, sizing
        from labctl.studies.size.size_summary import summarise_sizing

        skipped = [
            Candidate(gpu=each.gpu, model=each.model, variant=each.variant, workload=each.workload, problem=each.reason)
            for each in misfits
        ]
        result = sizing(runs, skipped)
        if not runs:
            return Conclusion(result, exit_status=1)
        best_run = next((run for run in runs if result.best and run.id == result.best.run), runs[0])
        return Conclusion(result, summarise_sizing(result), best_run, exit_status=0 if result.recommended else 1)


class Confirm(Bench):
    """The benchmark with which `size` checks its recommendation on the cluster. It has no command of its own."""

    name = "confirm"
    has_chosen_loads = False

    # The id of the search whose recommendation this checks.
    confirms: str | None = internal(None)
    # As in the search, a trace gives only the lengths.
    trace: Path | None = internal(None)

    @property
    def replays_trace(self) -> bool:
        return False

    def run(self, experiment: "Experiment") -> None:
        experiment.run.confirms = self.confirms
        super().run(experiment)
