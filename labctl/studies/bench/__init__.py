"""`labctl bench`: how fast a model is served at each of several loads."""

from typing import TYPE_CHECKING

from labctl.cluster.workflow_spec import MatrixSpec
from labctl.spec.load import PointOptions
from labctl.spec.request_content import AnyRequestOptions
from labctl.spec.target import MetricsUrlOption, ReplicasOption
from labctl.spec.value_types import DEFAULT_MAX_DURATION_S
from labctl.studies.study_types import DRAIN_S, ENGINE_START_S, LoadStudy

if TYPE_CHECKING:
    from labctl.core.results import Point, Run
    from labctl.measure.experiment import Experiment

# The deadline allows this for a point whose length is not known beforehand.
_UNKNOWN_POINT_S = 1800


class Bench(LoadStudy, MatrixSpec, PointOptions, AnyRequestOptions, MetricsUrlOption, ReplicasOption):
    name = command = "bench"
    has_chosen_loads = True

    def run(self, experiment: "Experiment") -> None:
        from labctl.measure import external_tools

        if not (loads := list(enumerate(self.loads))[len(experiment.run.points) :]):
            return
        with experiment.catching_errors(), experiment.load_tester() as tester:
            for number, load in loads:
                if experiment.tool:
                    folder = experiment.path / "tool" / f"{number:03}"
                    measurement = external_tools.measure(self, tester, experiment.tool, load, folder)
                else:
                    measurement = tester.measure(load, self.length)
                experiment.store(measurement)
                experiment.progress.measured(measurement.point)
                if measurement.error:
                    raise measurement.error
        if experiment.has_new_results:
            self._plot(experiment)

    def _plot(self, experiment: "Experiment") -> None:
        from labctl.store import run_plots

        run, folder = experiment.run, experiment.path / "plots"
        run_plots.plot_run(run, self.slo, folder / "summary.png")
        for number, each in experiment.measurements.items():
            run_plots.save(run_plots.timeline(run, each.point, each.columns, each.samples), folder / f"{number:03}.png")

    @property
    def load_tool(self) -> str:
        suits_genai_perf = self.on_cluster and self.speaks_openai and self.request_kind.streams_text and not self.images
        return self.tool or ("genai-perf" if suits_genai_perf else "builtin")

    @property
    def title_prefix(self) -> str:
        return "" if self.name == self.command else super().title_prefix

    @property
    def outline(self) -> str:
        values = ", ".join(f"{load.value:g}" for load in self.loads)
        return f"{self.loads[0].kind} {values}" + (f" ({self.arrivals} arrivals)" if self.rate else "")

    @property
    def length_text(self) -> str:
        from labctl.metrics.stopping import SHORTEST_S

        if self.length.until_steady:
            limit_s = self.max_duration or DEFAULT_MAX_DURATION_S
            longer = "" if self.max_duration else ", or longer if the requests are long"
            return f"each until its figures are steady, from {min(SHORTEST_S, limit_s):g} s to {limit_s:g} s{longer}"
        limits = [self.requests and f"{self.requests} requests", self.duration and f"{self.duration:g} s"]
        return " or ".join(limit for limit in limits if limit) or "the whole trace"

    def time_per_model_s(self, trace_s: float | None) -> float:
        from labctl.metrics.stopping import LONGEST_S

        def point_s(rate: float | None, speed: float | None) -> float:
            if self.length.until_steady:
                return self.max_duration or LONGEST_S
            if self.duration:
                return self.duration
            if speed:
                return (_UNKNOWN_POINT_S if trace_s is None else trace_s) / speed
            return (self.requests or 0) / rate if rate else _UNKNOWN_POINT_S

        # Conversations begin before the point does, so that all their turns are under way when it starts.
        lead_in_s = (self.turns - 1) * (self.think_time + DRAIN_S)
        return ENGINE_START_S + sum(lead_in_s + point_s(load.rate, load.speed) + DRAIN_S for load in self.loads)

    def figures(self, run: "Run", label: str) -> list[str]:
        """A line for each point, the busiest valid one first."""
        points = sorted(
            run.points, key=lambda point: (not point.valid, -(point.output_tokens_per_s or point.texts_per_s or 0))
        )
        return [f"{label}, {point.load}: {_figures_of(point) if point.valid else 'not valid'}" for point in points]


def _figures_of(point: "Point") -> str:
    parts = [
        point.output_tokens_per_s and f"{point.output_tokens_per_s:.0f} tok/s",
        point.texts_per_s and f"{point.texts_per_s:.0f} texts/s",
        point.texts_per_request and point.e2e_ms.p50 and f"e2e p50 {point.e2e_ms.p50:.0f} ms",
        point.ttft_ms.p50 and f"TTFT p50 {point.ttft_ms.p50:.0f} ms",
        point.tpot_ms.p50 and f"TPOT p50 {point.tpot_ms.p50:.1f} ms",
        point.cost_per_mtok and f"{point.cost_per_mtok:.3g} per Mtok",
        point.failed and f"{point.failed} failed",
        point.saturated and "saturated",
        point.slo_met is False and "misses SLO",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))
