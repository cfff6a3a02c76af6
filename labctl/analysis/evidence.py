"""Finds the measurements of a deployment that contradict each other."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from labctl.analysis.loaded_runs import LoadedRun, RunPoint
from labctl.core.formatting import load_value
from labctl.core.results import Load, Run
from labctl.spec.load import Targets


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


def search_misses(searches: Iterable[LoadedRun], targets: Targets) -> Iterator[Miss]:
    """A capacity under one SLO is also an upper limit under any stricter SLO."""
    for search in searches:
        run = search.run
        if not (capacity := run.capacity) or capacity.problems or not _is_as_strict(targets, search.spec):
            continue
        if capacity.per_s == 0:
            rates = [point.load.rate for point in run.points if point.load.rate]
            yield Miss(run, Load(rate=min(rates, default=0.001)), (run.started, 0))
        elif highest := capacity.interval[1]:
            yield Miss(run, Load(rate=highest), (run.started, 0))


def _is_as_strict(targets: Targets, other: Targets) -> bool:
    limits_hold = all(name in targets.slo and targets.slo[name] <= limit_s for name, limit_s in other.slo.items())
    return limits_hold and targets.percentile >= other.percentile


def describe_misses(misses: Sequence[Miss]) -> str:
    """Such as "rate 5, 10 (run 20270102-143000-ab12cd)"."""
    values = ", ".join(map(load_value, sorted({each.load.value for each in misses})))
    return f"{misses[0].load.kind} {values} (run {', '.join(dict.fromkeys(each.run.id for each in misses))})"


def differing(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns the keys whose values are not the same in all the mappings."""
    names = dict.fromkeys(name for mapping in mappings for name in mapping)
    return [name for name in names if any(mapping.get(name) != mappings[0].get(name) for mapping in mappings)]
