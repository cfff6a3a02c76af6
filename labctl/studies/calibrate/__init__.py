"""`labctl calibrate`: a short, designed load, and a model of the engine that is fitted to it."""

from typing import TYPE_CHECKING

from labctl.cluster.workflow_spec import MatrixSpec
from labctl.core.errors import InputError
from labctl.spec.base import Section, option
from labctl.spec.target import MetricsUrlOption
from labctl.spec.value_types import Seconds
from labctl.studies.study_types import DRAIN_S, ENGINE_START_S, LoadStudy

if TYPE_CHECKING:
    from labctl.core.results import Run
    from labctl.measure.experiment import Experiment
    from labctl.studies.summary import StudySummary

DEFAULT_LIMIT_S = 120.0
SHORTEST_LIMIT_S = 10


class Calibrate(LoadStudy, MatrixSpec, MetricsUrlOption):
    name = command = "calibrate"
    context_factor = 3

    time_limit: Seconds = option(
        Section.LOAD, "TIME", "The most time under load on each GPU. [120s]", default=DEFAULT_LIMIT_S
    )

    def check(self) -> None:
        super().check()
        if self.time_limit < SHORTEST_LIMIT_S:
            raise InputError(f"a calibration needs a --time-limit of at least {SHORTEST_LIMIT_S}s")
        if self.load_tool != "builtin":
            raise InputError(f"{self.load_tool} cannot send the load of a calibration; pass --tool builtin")

    def run(self, experiment: "Experiment") -> None:
        from labctl.studies.calibrate.designed_load import calibrate
        from labctl.studies.calibrate.sender import ServerSender

        if (run := experiment.run).calibration:
            return
        with experiment.catching_errors(), experiment.load_tester() as tester:
            sender = ServerSender(tester, experiment)
            run.calibration, loads = calibrate(sender, max(self.time_limit - sender.now_s, SHORTEST_LIMIT_S / 2))
            # The last point holds the check. If that was not measured properly, the check proves nothing.
            run.calibration.problem = run.calibration.problem or next(iter(sender.points[-1].problems), None)
            experiment.save()
        if run.calibration and run.calibration.check and experiment.has_new_results:
            from labctl.store import run_plots
            from labctl.studies.calibrate.calibration_plot import calibration

            run_plots.save(calibration(run, loads), experiment.path / "plots" / "calibration.png")

    @property
    def outline(self) -> str:
        return "bursts and mixed arrivals that show the engine's step time"

    @property
    def length_text(self) -> str:
        return f"at most {self.time_limit:g} s"

    def time_per_model_s(self, trace_s: float | None) -> float:
        return ENGINE_START_S + self.time_limit + DRAIN_S

    def figures(self, run: "Run", label: str) -> list[str]:
        return [f"{label}: {summary.lines[0]}"] if (summary := self.summary(run)) else []

    def summary(self, run: "Run") -> "StudySummary | None":
        from labctl.studies.calibrate.calibration_summary import summarise_calibration

        return summarise_calibration(run) if run.calibration else None
