"""The sizings in a store, checked against what other runs measured on the same deployments."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from labctl.analysis import evidence
from labctl.analysis.evidence import Miss, RunPoint
from labctl.core.formatting import figure
from labctl.core.results import Load, Run
from labctl.studies.size.recommendation import Sizing, sizing

_SAME_IN_A_SIZING = ("slo", "percentile", "set", "url", "engine", "adapter")

# Gives a benchmark's point as judged by the SLO of a search.
Rejudge = Callable[[RunPoint, Run], RunPoint]


def sizings(runs: Sequence[Run], rate: float | None, rejudge: Rejudge) -> list[Sizing]:
    """One for each model, workload, SLO and rate, the latest first. Of each GPU, its latest search counts."""
    groups: dict[str, dict[str, Run]] = {}
    deployments = defaultdict(list)
    for run in runs:
        deployments[evidence.deployment_of(run)].append(run)
        if run.capacity:
            same = [evidence.workload_of(run), rate or run.spec.get("rate"), *map(run.spec.get, _SAME_IN_A_SIZING)]
            key = evidence.as_key(same)
            groups[key] = groups.pop(key, {}) | {run.gpu: run}
    problems, warnings = {}, {}
    for search in (search for group in groups.values() for search in group.values()):
        others = [run for run in deployments[evidence.deployment_of(search)] if run is not search]
        misses = _misses_below_capacity(search, others, rejudge)
        if later := [each for each in misses if each.run.started > search.started]:
            problems[search.id] = (
                f"later measurements did not carry {evidence.describe_misses(later)}, which is below this capacity; "
                "run `labctl size` again"
            )
        elif misses:
            warnings[search.id] = [
                f"Earlier measurements did not carry {evidence.describe_misses(misses)}. The newer search is used."
            ]
        warnings.setdefault(search.id, []).extend(_higher_earlier_capacities(search, others))
    confirmations = [run for run in runs if run.study == "confirm"]
    return [
        sizing([*group.values(), *confirmations], rate=rate, problems=problems, warnings=warnings)
        for group in reversed(groups.values())
    ]


def _misses_below_capacity(search: Run, others: Sequence[Run], rejudge: Rejudge) -> list[Miss]:
    if not (search.capacity and search.capacity.per_s):
        return []
    # A miss inside the capacity's interval is to be expected.
    lowest = Load(rate=search.capacity.interval[0] or search.capacity.per_s)
    entries = [RunPoint(run, *each) for run in others if run.study == "bench" for each in enumerate(run.points)]
    below = [each for each in entries if each.point.load.rate and each.point.load.rate <= lowest.value]
    misses = evidence.benchmark_misses([rejudge(each, search) for each in evidence.latest_at_each_load(below)], True)
    misses += evidence.search_misses(others, search.spec["slo"], search.spec["percentile"])
    return [each for each in misses if each.contradicts(lowest)]


def _higher_earlier_capacities(search: Run, others: Sequence[Run]) -> Iterator[str]:
    for run in others:
        if run.started < search.started and run.capacity and (lowest := run.capacity.interval[0]):
            misses = evidence.search_misses([search], run.spec["slo"], run.spec["percentile"])
            if any(each.contradicts(Load(rate=lowest)) for each in misses):
                yield (
                    f"An earlier search found {figure(run.capacity.per_s)} requests/s (run {run.id}). "
                    "The newer search is used."
                )
