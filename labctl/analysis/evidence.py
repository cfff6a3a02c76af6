"""What each point shows about a deployment, and which measurements contradict each other."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from labctl.core import notation
from labctl.core.results import Load, Point, Run
from labctl.spec.spec import Spec
from labctl.store import record_files

# What makes requests other requests, with what each is unless given.
_REQUESTS = (
    "input_tokens", "input_stddev", "output_tokens", "output_stddev", "prefix_tokens", "turns", "think_time", "prompts",
    "trace", "max_input_tokens", "max_output_tokens", "endpoint", "arrivals", "burstiness", "body", "follow_up_tokens",
)  # fmt: skip
_WORKLOAD = {name: Spec.model_fields[name].default for name in _REQUESTS}
# With no SLO, a point that fails more than this share of its requests does not carry its load.
_FAILURES = 0.01

Outcome = Literal["carried", "missed", "not_valid", "nonsense_output", "slo_unknown", "no_throughput"]


class Entry(NamedTuple):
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
        """Sorts the older first."""
        return self.point.started or self.run.started, self.number

    def outcome(self, has_slo: bool) -> Outcome:
        point = self.point
        if not point.valid:
            return "not_valid"
        if self.run.output_check_failed:
            return "nonsense_output"
        missed = point.slo_met is False if has_slo else point.failed > _FAILURES * (point.ok + point.failed)
        if missed or point.saturated:
            return "missed"
        if has_slo and point.slo_met is None:
            return "slo_unknown"
        return "carried" if point.requests_per_s and point.steady else "no_throughput"


class Miss(NamedTuple):
    """A load that a deployment did not carry: a benchmark's point, or the upper end of a search's capacity."""

    run: Run
    load: Load
    order: tuple[str, int]

    def contradicts(self, load: Load) -> bool:
        """Whether a deployment that carries `load` should have carried this one too."""
        return self.load.kind == load.kind and self.load.value <= load.value


def latest_at_each_load(entries: Iterable[Entry]) -> list[Entry]:
    """Of the valid points, in order of load. Taking the best of several would reward luck."""
    latest = {each.point.load: each for each in sorted(entries, key=lambda each: each.order) if each.point.valid}
    return sorted(latest.values(), key=lambda entry: entry.point.load.value)


def benchmark_misses(entries: Iterable[Entry], has_slo: bool) -> list[Miss]:
    return [Miss(each.run, each.point.load, each.order) for each in entries if each.outcome(has_slo) == "missed"]


def search_misses(searches: Iterable[Run], slo: Mapping[str, str], percentile: float) -> Iterator[Miss]:
    """A capacity under one SLO is also an upper limit under any stricter SLO."""
    for run in searches:
        if not (found := run.capacity) or found.problems or run.spec["percentile"] > percentile:
            continue
        limits = run.spec["slo"].items()
        if all(name in slo and notation.seconds(slo[name]) <= notation.seconds(limit) for name, limit in limits):
            if found.per_s == 0:
                rates = [point.load.rate for point in run.points if point.load.rate]
                yield Miss(run, Load(rate=min(rates, default=0.001)), (run.started, 0))
            elif most := found.interval[1]:
                yield Miss(run, Load(rate=most), (run.started, 0))


def described(misses: Sequence[Miss]) -> str:
    """Such as "rate 5, 10 (run 20270102-143000-ab12cd)"."""
    values = ", ".join(f"{float(f'{value:.4g}'):g}" for value in sorted({each.load.value for each in misses}))
    return f"{misses[0].load.kind} {values} (run {', '.join(dict.fromkeys(each.run.id for each in misses))})"


def workload_of(run: Run) -> dict[str, Any]:
    """The model, and what was asked of it, where that is not the default."""
    given = {name: value for name, usual in _WORKLOAD.items() if (value := run.spec.get(name, usual)) != usual}
    for name in given.keys() & ("prompts", "trace"):
        given[name] = Path(given[name]).name + (f" ({run.inputs[name]})" if name in run.inputs else "")
    return {"model": run.model} | given


def conditions_of(entry: Entry) -> dict[str, Any]:
    """All else that bears on the figures, but for the GPU's name."""
    return _serving_conditions(entry.run) | {"load": entry.point.load.kind, "tool": entry.run.tool}


def deployment_of(run: Run) -> str:
    """The same for runs that measured one deployment under one workload, whichever study or tool sent the load."""
    return as_key([workload_of(run), run.gpu, _serving_conditions(run)])


def _serving_conditions(run: Run) -> dict[str, Any]:
    versions = {name: run.versions.get(name) for name in ("vllm", "llama.cpp", "triton", "sglang", "tgi", "nim")}
    found = {"engine": run.engine, **versions, **run.engine_settings, "revision": (run.model_revision or "")[:7]}
    found |= {"weights": None, "url": run.spec.get("url")}
    found["device"] = (run.hardware.get("device") or "").removeprefix(f"{run.gpu_count} × ")
    found["gpus"] = run.gpu_count
    return {name: value for name, value in found.items() if value not in (None, "")}


def differing(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for mapping in mappings for name in mapping)
    return [name for name in names if any(mapping.get(name) != mappings[0].get(name) for mapping in mappings)]


def as_key(value: object) -> str:
    return json.dumps(value, sort_keys=True)
