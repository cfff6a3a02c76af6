"""A stored run and its points, with what decides which other runs they can be compared with."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from labctl.core.results import Point, Run
from labctl.engines import ENGINES
from labctl.metrics import point_summary
from labctl.metrics.columns import Timings
from labctl.metrics.telemetry import TelemetrySample
from labctl.spec.load import PointOptions, Targets
from labctl.store import record_files
from labctl.studies.study_table import spec_of, study_of
from labctl.studies.study_types import LoadStudy

# The options that define a workload. Runs are compared only if all of these are equal.
_WORKLOAD_OPTIONS = (
    "input_tokens", "input_stddev", "output_tokens", "output_stddev", "prefix_tokens", "turns", "think_time", "prompts",
    "trace", "max_input_tokens", "max_output_tokens", "endpoint", "arrivals", "burstiness", "body", "follow_up_tokens",
    "batch_size", "images", "image_size", "text",
)  # fmt: skip
_DEFAULTS = PointOptions.defaults()
# The keys of `Run.versions` that hold an engine's version. Other programs' versions do not separate deployments.
_ENGINE_VERSIONS = [engine.version_key for engine in ENGINES.values()]
# With no SLO, a point carries its load only if at most this share of its requests failed.
_MAX_FAILED_SHARE = 0.01

PointOutcome = Literal["carried", "missed", "not_valid", "nonsense_output", "slo_unknown", "no_throughput"]
T = TypeVar("T")


@dataclass(eq=False)
class LoadedRun:
    """Each property is computed when it is first used, which keeps loading a large store fast."""

    run: Run
    # A message is added for each file that cannot be read. The runs of one store share this list.
    skipped: list[str] = field(default_factory=list)

    @cached_property
    def spec(self) -> LoadStudy:
        return spec_of(self.run)

    @cached_property
    def entries(self) -> list["RunPoint"]:
        """A search has none, because a short and lucky probe would look like a load that the GPU carries."""
        points = self.run.points if study_of(self.run).has_chosen_loads else []
        return [RunPoint(self, number, point) for number, point in enumerate(points)]

    @cached_property
    def workload(self) -> dict[str, Any]:
        """The model, and those options of the requests that differ from their defaults."""
        values, digests = self.spec.as_file(_WORKLOAD_OPTIONS), self.run.inputs
        given = {name: values[name] for name in _WORKLOAD_OPTIONS if name in values and values[name] != _DEFAULTS[name]}
        for name in given.keys() & ("prompts", "trace"):
            given[name] = Path(given[name]).name + (f" ({digests[name]})" if name in digests else "")
        return {"model": self.run.model} | given

    @cached_property
    def serving_conditions(self) -> dict[str, Any]:
        run = self.run
        conditions = {"engine": run.engine, **{name: run.versions.get(name) for name in _ENGINE_VERSIONS}}
        conditions |= run.engine_settings
        conditions |= {"revision": (run.model_revision or "")[:7], "weights": None, "url": self.spec.url}
        device = (run.hardware.get("device") or "").removeprefix(f"{run.gpu_count} × ")
        everything = conditions | {"device": device, "gpus": run.gpu_count}
        return {name: value for name, value in everything.items() if value not in (None, "")}

    @cached_property
    def deployment(self) -> str:
        """A key that is equal for runs of the same deployment and workload, whichever study or tool sent the load."""
        return as_key([self.workload, self.run.gpu, self.serving_conditions])

    def read(self, path: Path, reader: Callable[[Path], T]) -> T | None:
        """Returns None if the file is missing or damaged."""
        try:
            return reader(path) if path.exists() else None
        except (OSError, ValueError, KeyError) as error:
            if (message := f"cannot read {path}: {error}") not in self.skipped:
                self.skipped.append(message)
            return None


class RunPoint(NamedTuple):
    """One point of a benchmark. `number` is its index in the run."""

    loaded: LoadedRun
    number: int
    point: Point

    @property
    def run(self) -> Run:
        return self.loaded.run

    @property
    def records(self) -> Path:
        return record_files.records_path(Path(self.run.path), self.number)

    @property
    def telemetry(self) -> Path:
        return record_files.telemetry_path(Path(self.run.path), self.number)

    @property
    def order(self) -> tuple[str, int]:
        """A sort key that puts older points first."""
        return self.point.started or self.run.started, self.number

    @property
    def conditions(self) -> dict[str, Any]:
        """Everything that affects the figures, other than the workload and the GPU's name."""
        return self.loaded.serving_conditions | {"load": self.point.load.kind, "tool": self.run.tool}

    def timings(self) -> Timings | None:
        return self.loaded.read(self.records, record_files.read_timings)

    def samples(self) -> list[TelemetrySample]:
        return self.loaded.read(self.telemetry, record_files.read_samples) or []

    def apply_slo(self, targets: Targets) -> None:
        """Judges the point again: from its records or, if it has none, from its percentiles."""
        point = self.point
        point.slo_attainment = point.slo_met = point.goodput_per_s = None
        point.intervals = {k: v for k, v in point.intervals.items() if k not in ("slo_attainment", "goodput_per_s")}
        if not targets.slo:
            return
        if timings := self.timings():
            point_summary.apply_slo(point, timings, targets.slo, targets.percentile)
        else:
            point.slo_met = point_summary.slo_met_by_summary(point, targets.slo, targets.percentile)

    def outcome(self, has_slo: bool) -> PointOutcome:
        point = self.point
        if not point.valid:
            return "not_valid"
        if self.run.output_check_failed:
            return "nonsense_output"
        missed = point.slo_met is False if has_slo else point.failed > _MAX_FAILED_SHARE * (point.ok + point.failed)
        if missed or point.saturated:
            return "missed"
        if has_slo and point.slo_met is None:
            return "slo_unknown"
        return "carried" if point.requests_per_s and point.steady else "no_throughput"


def as_key(value: object) -> str:
    return json.dumps(value, sort_keys=True)
