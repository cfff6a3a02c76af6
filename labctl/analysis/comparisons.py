"""Which runs can be set side by side, and which of them wins."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from labctl.adapters.store import tables
from labctl.core.results import Point, Run
from labctl.core.spec import Spec

# What makes requests other requests, with what each is unless given.
_REQUESTS = (
    "input_tokens", "input_stddev", "output_tokens", "output_stddev", "prefix_tokens", "turns", "think_time", "prompts",
    "trace", "max_input_tokens", "max_output_tokens", "endpoint", "arrivals", "burstiness", "body", "follow_up_tokens",
)  # fmt: skip
_WORKLOAD = {name: Spec.model_fields[name].default for name in _REQUESTS}
# With no SLO, a point that fails more than this share of its requests does not carry its load.
_FAILURES = 0.01


class Entry(NamedTuple):
    run: Run
    number: int
    point: Point

    @property
    def records(self) -> Path:
        return tables.records_path(Path(self.run.path), self.number)

    @property
    def telemetry(self) -> Path:
        return tables.telemetry_path(Path(self.run.path), self.number)


def workload_of(run: Run) -> dict[str, Any]:
    """The model, and what was asked of it, where that is not the default."""
    given = {name: value for name, usual in _WORKLOAD.items() if (value := run.spec.get(name, usual)) != usual}
    for name in given.keys() & ("prompts", "trace"):
        given[name] = Path(given[name]).name + (f" ({run.inputs[name]})" if name in run.inputs else "")
    return {"model": run.model} | given


def conditions_of(entry: Entry) -> dict[str, Any]:
    """All else that bears on the figures, but for the GPU's name."""
    run = entry.run
    versions = {name: run.versions.get(name) for name in ("vllm", "llama.cpp", "triton", "sglang", "tgi", "nim")}
    found = {"engine": run.engine, **versions, **run.engine_settings, "revision": (run.model_revision or "")[:7]}
    found |= {"weights": None, "load": entry.point.load.kind, "tool": run.tool, "url": run.spec.get("url")}
    found["device"] = (run.hardware.get("device") or "").removeprefix(f"{run.gpu_count} × ")
    found["gpus"] = run.gpu_count
    return {name: value for name, value in found.items() if value not in (None, "")}


def differing(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for mapping in mappings for name in mapping)
    return [name for name in names if any(mapping.get(name) != mappings[0].get(name) for mapping in mappings)]


@dataclass
class Series:
    """The points of one GPU under one set of conditions."""

    label: str
    gpu: str
    entries: list[Entry]

    @cached_property
    def curve(self) -> list[Entry]:
        """The latest valid point at each load: taking the best of several would reward luck."""
        latest = {entry.point.load: entry for entry in self.entries if entry.point.valid}
        return sorted(latest.values(), key=lambda entry: entry.point.load.value)

    def best(self, has_slo: bool) -> Entry | None:
        """The highest throughput that it was seen to sustain."""

        def carries(point: Point) -> bool:
            good = point.slo_met if has_slo else point.failed <= _FAILURES * (point.ok + point.failed)
            # An earlier release stored a throughput even for a point with no steady window.
            steady = not point.window or point.window.steady
            return bool(good and steady and point.requests_per_s and not point.saturated)

        carried = [entry for entry in self.curve if carries(entry.point)]
        return max(carried, key=lambda entry: entry.point.requests_per_s or 0, default=None)


@dataclass
class Comparison:
    """The runs of one model under one workload."""

    workload: dict[str, Any]
    series: list[Series]
    # The conditions, other than the GPU, that are not the same for every series.
    differences: list[str]

    @property
    def title(self) -> str:
        rest = dict(self.workload)
        lengths = [
            f"{rest.pop(f'{side}put_tokens')} tokens {side}" for side in ("in", "out") if f"{side}put_tokens" in rest
        ]
        model = rest.pop("model")
        points = (entry.point for series in self.series for entry in series.entries)
        if by_turn := next((point.input_tokens_by_turn for point in points if point.input_tokens_by_turn), None):
            lengths.append(f"input growing to {by_turn[-1]:.0f} tokens")
        return ", ".join([model, *lengths, *(f"{name.replace('_', ' ')} {value}" for name, value in rest.items())])

    @cached_property
    def targets(self) -> list[tuple[dict[str, str], float]]:
        """The different SLOs of its runs, each with its percentile."""
        specs = [entry.run.spec for series in self.series for entry in series.entries]
        found = [(spec.get("slo") or {}, spec.get("percentile", 95) if spec.get("slo") else 95) for spec in specs]
        return [target for index, target in enumerate(found) if target not in found[:index]]

    @property
    def slo(self) -> dict[str, str]:
        """Empty unless all its runs have the same."""
        return self.targets[0][0] if len(self.targets) == 1 else {}

    @property
    def percentile(self) -> float:
        return self.targets[0][1] if self.slo else 95

    @cached_property
    def by_cost(self) -> bool:
        """Whether every contender has a price."""
        return all(entry.point.cost_per_mtok for _, entry in self._bests if entry)

    @cached_property
    def _bests(self) -> list[tuple[Series, Entry | None]]:
        return [(series, series.best(bool(self.slo))) for series in self.series]

    @cached_property
    def ranking(self) -> list[tuple[Series, Entry | None]]:
        """The winner first: by cost if every contender has a price, else by throughput for each GPU."""

        def score(entry: Entry | None) -> float:
            if not entry:
                return float("inf")
            return (
                (entry.point.cost_per_mtok or 0)
                if self.by_cost
                else -(entry.point.requests_per_s or 0) / entry.run.gpu_count
            )

        return sorted(self._bests, key=lambda pair: score(pair[1]))


def compare(entries: Iterable[Entry]) -> list[Comparison]:
    """`entries` are oldest first; the comparisons, latest first."""
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        key = _key(workload_of(entry.run))
        groups[key] = groups.pop(key, [])
        groups[key].append(entry)
    return [_comparison(group) for group in reversed(groups.values())]


def _comparison(entries: list[Entry]) -> Comparison:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.run.gpu, _key(conditions_of(entry))].append(entry)
    conditions = {key: conditions_of(group[0]) for key, group in groups.items()}
    differences = differing(list(conditions.values()))
    # Different GPUs are different devices; that needs saying only if one name covers two.
    if len({(gpu, each.get("device")) for (gpu, _), each in conditions.items()}) == len({gpu for gpu, _ in groups}):
        differences = [name for name in differences if name != "device"]
    series = []
    for key, group in groups.items():
        own = [f"{name}={conditions[key][name]}" for name in differences if name in conditions[key]]
        series.append(Series(" ".join([key[0], *own]), key[0], group))
    return Comparison(workload_of(entries[0].run), sorted(series, key=lambda each: each.label), differences)


def _key(mapping: Mapping[str, Any]) -> str:
    return json.dumps(mapping, sort_keys=True)
