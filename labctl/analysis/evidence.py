"""What each point shows about a deployment, and which measurements contradict each other."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from labctl.core import notation
from labctl.core.formatting import load_value
from labctl.core.results import Load, Point, Run
from labctl.store import record_files
from labctl.studies.bench import Bench

# What makes requests other requests, with what each is unless given.
_REQUESTS = (
    "input_tokens", "input_stddev", "output_tokens", "output_stddev", "prefix_tokens", "turns", "think_time", "prompts",
    "trace", "max_input_tokens", "max_output_tokens", "endpoint", "arrivals", "burstiness", "body", "follow_up_tokens",
)  # fmt: skip
_WORKLOAD = {name: Bench.defaults()[name] for name in _REQUESTS}
# With no SLO, a point carries its load only if at most this share of its requests failed.
_MAX_FAILED_SHARE = 0.01

Outcome = Literal["carried", "missed", "not_valid", "nonsense_output", "slo_unknown", "no_throughput"]


class RunPoint(NamedTuple):
    """One point together with its run. `number` is the point's index in the run."""

    run: Run
    number: int
    point: Point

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

    def outcome(self, has_slo: bool) -> Outcome:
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


class Miss(NamedTuple):
    """A load that a deployment did not carry: a benchmark's point, or the upper end of a capacity's interval."""

    run: Run
    load: Load
    order: tuple[str, int]

    def contradicts(self, load: Load) -> bool:
        """Whether a deployment that carries `load` should have carried this one too."""
        return self.load.kind == load.kind and self.load.value <= load.value


def latest_at_each_load(entries: Iterable[RunPoint]) -> list[RunPoint]:
    """Returns the latest valid point at each load, in order of load. Taking the best one would reward luck."""
    latest = {each.point.load: each for each in sorted(entries, key=lambda each: each.order) if each.point.valid}
    return sorted(latest.values(), key=lambda entry: entry.point.load.value)


def benchmark_misses(entries: Iterable[RunPoint], has_slo: bool) -> list[Miss]:
    return [Miss(each.run, each.point.load, each.order) for each in entries if each.outcome(has_slo) == "missed"]


def search_misses(searches: Iterable[Run], slo: Mapping[str, str], percentile: float) -> Iterator[Miss]:
    """A capacity under one SLO is also an upper limit under any stricter SLO."""
    for run in searches:
        if not (capacity := run.capacity) or capacity.problems or run.spec["percentile"] > percentile:
            continue
        limits = run.spec["slo"].items()
        if all(name in slo and notation.seconds(slo[name]) <= notation.seconds(limit) for name, limit in limits):
            if capacity.per_s == 0:
                rates = [point.load.rate for point in run.points if point.load.rate]
                yield Miss(run, Load(rate=min(rates, default=0.001)), (run.started, 0))
            elif highest := capacity.interval[1]:
                yield Miss(run, Load(rate=highest), (run.started, 0))


def describe_misses(misses: Sequence[Miss]) -> str:
    """Such as "rate 5, 10 (run 20270102-143000-ab12cd)"."""
    values = ", ".join(map(load_value, sorted({each.load.value for each in misses})))
    return f"{misses[0].load.kind} {values} (run {', '.join(dict.fromkeys(each.run.id for each in misses))})"


def workload_of(run: Run) -> dict[str, Any]:
    """The model, and those options of the requests that differ from their defaults."""
    given = {name: value for name, usual in _WORKLOAD.items() if (value := run.spec.get(name, usual)) != usual}
    for name in given.keys() & ("prompts", "trace"):
        given[name] = Path(given[name]).name + (f" ({run.inputs[name]})" if name in run.inputs else "")
    return {"model": run.model} | given


def conditions_of(entry: RunPoint) -> dict[str, Any]:
    """Everything that affects the figures, other than the workload and the GPU's name."""
    return _serving_conditions(entry.run) | {"load": entry.point.load.kind, "tool": entry.run.tool}


def deployment_of(run: Run) -> str:
    """A key that is equal for runs of the same deployment and workload, whichever study or tool sent the load."""
    return as_key([workload_of(run), run.gpu, _serving_conditions(run)])


def _serving_conditions(run: Run) -> dict[str, Any]:
    versions = {name: run.versions.get(name) for name in ("vllm", "llama.cpp", "triton", "sglang", "tgi", "nim")}
    conditions = {"engine": run.engine, **versions, **run.engine_settings, "revision": (run.model_revision or "")[:7]}
    conditions |= {"weights": None, "url": run.spec.get("url")}
    conditions["device"] = (run.hardware.get("device") or "").removeprefix(f"{run.gpu_count} × ")
    conditions["gpus"] = run.gpu_count
    return {name: value for name, value in conditions.items() if value not in (None, "")}


def differing(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the keys whose values are not the same in all the mappings."""
    names = dict.fromkeys(name for mapping in mappings for name in mapping)
    return [name for name in names if any(mapping.get(name) != mappings[0].get(name) for mapping in mappings)]


def as_key(value: object) -> str:
    return json.dumps(value, sort_keys=True)
