"""Loads runs as pandas data frames, judged by the SLO and the prices that the reader chooses."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from labctl.analysis import answers, sizings
from labctl.analysis.comparisons import Comparison, compare
from labctl.analysis.loaded_runs import LoadedRun, RunPoint
from labctl.analysis.qualities import qualities
from labctl.core import gpus, notation
from labctl.core.errors import InputError
from labctl.core.results import ModelEstimate, Run, Summary
from labctl.metrics import point_summary
from labctl.spec.load import Targets
from labctl.store import estimates, record_files, run_folders
from labctl.store.selection import DateFilter, Names, select
from labctl.studies.estimate.estimate_summary import summarise_estimate
from labctl.studies.quality.comparison import QualityResult
from labctl.studies.quality.quality_summary import summarise_quality
from labctl.studies.size.recommendation import Sizing
from labctl.studies.size.size_summary import summarise_sizing
from labctl.studies.study_table import study_of
from labctl.studies.summary import StudySummary
from labctl.studies.tune.tune_summary import summarise_tuning

if TYPE_CHECKING:
    import pandas as pd

_LISTS = ("problems", "warnings", "unsupported")


def load(
    path: Path | str | None = None,
    *,
    ids: Names = (),
    model: Names = (),
    gpu: Names = (),
    tag: Names = (),
    since: DateFilter = None,
    until: DateFilter = None,
    slo: Names | Mapping[str, str] = (),
    percentile: float | str | None = None,
    price: Names | Mapping[str, float] = (),
    rate: float | None = None,
) -> "Results":
    """The runs in a store, or in one run's folder.

    `model` matches any part of a name. `slo` and `price` are written as the options are, such as
    "ttft=500ms,tpot=50ms" and {"l4": 0.7}, and replace those that the runs were measured with. With `rate`, in
    requests per second, options are ranked by the cost of the replicas that are needed to serve it.
    """
    if rate is not None and not 0 < rate < math.inf:
        raise InputError(f"--rate must be a number of requests per second above 0, not {rate}")
    options = {"slo": slo, "percentile": percentile, "price": price}
    targets = Targets.parse({name: value for name, value in options.items() if value})
    results = Results(*select(path, ids, model, gpu, tag, since, until), targets, rate)
    if not (ids or tag or since or until):
        stored, errors = estimates.read_all(run_folders.root(path))
        names = [name.lower() for name in notation.listed(model)]
        results.estimates = [each for each in stored if not names or any(name in each.model.lower() for name in names)]
        results.skipped += errors
    return results


class Results:
    def __init__(self, runs: list[Run], skipped: list[str], targets: Targets, rate: float | None = None) -> None:
        self.runs, self.rate = runs, rate
        # A message for each file that could not be read.
        self.skipped = skipped
        self._loaded = [LoadedRun(run, skipped) for run in runs]
        self.entries = [entry for each in self._loaded for entry in each.entries]
        self.tunings = [run for run in reversed(runs) if run.tuning]
        self.estimates: list[ModelEstimate] = []
        known = {run.gpu for run in runs}
        if runs and (unknown := [name for name in targets.price if not gpus.meant_by(name, known)]):
            raise InputError(f"--price names {unknown[0]}, but these runs are on {', '.join(sorted(known))}")
        for each in self._loaded:
            _apply_targets(each, targets)

    def __repr__(self) -> str:
        return f"<Results: {len(self.runs)} runs, {len(self.entries)} points>"

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """One for each model and workload, the latest first."""
        return compare(self._loaded, self.rate)

    @cached_property
    def sizings(self) -> list[Sizing]:
        return sizings.sizings(self._loaded, self.rate)

    @cached_property
    def qualities(self) -> list[QualityResult]:
        return qualities(self.runs)

    @cached_property
    def findings(self) -> list[StudySummary]:
        """The results of `size`, `tune` and `quality`, and the latest `estimate` of each model and workload."""
        return [
            *map(summarise_sizing, self.sizings),
            *map(summarise_tuning, self.tunings),
            *map(summarise_quality, self.qualities),
            *reversed({each.title: each for each in map(summarise_estimate, self.estimates)}.values()),
        ]

    @cached_property
    def points(self) -> "pd.DataFrame":
        """A row for each point, with the conclusion of its comparison."""
        import pandas as pd

        conclusions = {key: row for each in self.comparisons for key, row in _conclusion_columns(each)}
        frame = pd.DataFrame([_row(entry) | conclusions[id(entry.point)] for entry in self.entries])
        return frame.astype({name: "Int64" for name in ("rank", "replicas") if name in frame})

    @cached_property
    def requests(self) -> "pd.DataFrame":
        """A row for each request. The latencies of one that failed are NaN."""
        return _concatenate([(each, each.loaded.read(each.records, _read_requests)) for each in self.entries])

    @cached_property
    def telemetry(self) -> "pd.DataFrame":
        """A row for each sample of the engine's or the GPU's metrics."""
        return _concatenate([(each, each.loaded.read(each.telemetry, _read_telemetry)) for each in self.entries])


def _apply_targets(loaded: LoadedRun, targets: Targets) -> None:
    """Call it before `loaded.spec` is first used."""
    run = loaded.run
    if name := gpus.name_for(run.gpu, targets.price):
        run.price_per_hour = targets.price[name] * run.gpu_count
        for point in run.points:
            point_summary.apply_price(point, run.price_per_hour)
    # A capacity holds only for the SLO that its search used.
    if study_of(run).has_chosen_loads and (changed := targets.explicit - {"price"}):
        run.spec |= targets.as_file(changed)
        for entry in loaded.entries:
            entry.apply_slo(loaded.spec)


def _read_requests(path: Path) -> "pd.DataFrame":
    table = record_files.read_table(path)
    timings = record_files.timings(table)
    frame: pd.DataFrame = table.to_pandas()
    return frame.assign(ok=timings.ok, **{f"{name}_ms": each * 1000 for name, each in timings.latencies_s.items()})


def _read_telemetry(path: Path) -> "pd.DataFrame":
    frame: pd.DataFrame = record_files.read_table(path).to_pandas()
    return frame


def _concatenate(parts: list[tuple[RunPoint, "pd.DataFrame | None"]]) -> "pd.DataFrame":
    """Joins the points' frames, and adds the columns that say which point each row belongs to."""
    import pandas as pd

    if not (frames := [(entry, frame) for entry, frame in parts if frame is not None]):
        return pd.DataFrame(columns=["run", "model", "gpu", "variant", "point", "load"])
    keys = pd.DataFrame([_keys(entry) for entry, _ in frames])
    keys = keys.astype(dict.fromkeys(("run", "model", "gpu", "variant", "load"), "category"))
    repeated = keys.loc[keys.index.repeat([len(frame) for _, frame in frames])].reset_index(drop=True)
    return pd.concat([repeated, pd.concat([frame for _, frame in frames], ignore_index=True)], axis=1)


def _conclusion_columns(comparison: Comparison) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each point's id() and its columns. Only the point that a series is ranked by has a rank."""
    conclusion = " ".join(answers.answer(comparison))
    for place, (series, best) in enumerate(comparison.ranking, start=1):
        for entry in series.entries:
            overruled = comparison.standings[series.label].overrules(entry)
            row: dict[str, Any] = {
                "outcome": "overruled" if overruled else comparison.outcome(entry),
                "rank": place if entry is best else None,
            }
            if comparison.rate:
                serving = comparison.serving(entry if entry is best else None)
                row["replicas"] = serving.replicas if serving else None
                row["cost_per_month"] = serving.cost_per_month if serving else None
            yield id(entry.point), row | {"notes": " ".join(entry.run.notes), "conclusion": conclusion}


def _keys(entry: RunPoint) -> dict[str, Any]:
    run = entry.run
    names = {"run": run.id, "model": run.model, "gpu": run.gpu, "variant": run.variant or ""}
    return names | {"point": entry.number, "load": str(entry.point.load)}


def _row(entry: RunPoint) -> dict[str, Any]:
    run, point = entry.run, entry.point
    row = _keys(entry) | {"rate": point.load.rate, "concurrency": point.load.concurrency, "speed": point.load.speed}
    row |= {"engine": run.engine, "tool": point.tool or run.tool, "gpu_count": run.gpu_count}
    row |= {"price_per_hour": run.price_per_hour, "tags": ",".join(run.tags), "status": run.status}
    for name, value in msgspec.structs.asdict(point).items():
        if isinstance(value, Summary):
            row |= {f"{name}_{level}": figure for level, figure in msgspec.structs.asdict(value).items()}
        elif name in _LISTS:
            row[name] = "; ".join(value)
        elif name not in row and name not in ("intervals", "failures", "window", "telemetry", "answer_outcomes"):
            row[name] = value
    row["failures"] = "; ".join(f"{each.count} {cause}: {each.message}" for cause, each in point.failures.items())
    row |= {f"answers_{outcome}": count for outcome, count in point.answer_outcomes.items()}
    for name, ends in point.intervals.items():
        row |= dict(zip((f"{name.replace('.', '_')}_low", f"{name.replace('.', '_')}_high"), ends, strict=True))
    return row | point.telemetry
