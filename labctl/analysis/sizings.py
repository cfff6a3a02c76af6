"""The sizings in a store, checked against what other runs measured on the same deployments."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from labctl.analysis import evidence
from labctl.analysis.evidence import Miss
from labctl.analysis.loaded_runs import LoadedRun, as_key
from labctl.core.formatting import figure
from labctl.core.results import Load
from labctl.studies.size.recommendation import Sizing, sizing

# Searches belong to one sizing if their workloads and these options are equal, apart from what a matrix varied.
_SHARED_OPTIONS = ("slo", "percentile", "set", "url", "engine", "adapter")


def sizings(runs: Sequence[LoadedRun], rate: float | None) -> list[Sizing]:
    """Returns one for each model, workload, SLO and rate, the latest first. It uses each variant's latest search."""
    groups: dict[str, dict[str, LoadedRun]] = {}
    deployments = defaultdict(list)
    for each in runs:
        deployments[each.deployment].append(each)
        if each.run.capacity:
            key = as_key([each.workload, _shared_options(each, rate)])
            groups[key] = groups.pop(key, {}) | {as_key([each.run.label, each.spec.set]): each}
    problems, warnings = {}, defaultdict(list)
    for search in (search for group in groups.values() for search in group.values()):
        others = [each for each in deployments[search.deployment] if each is not search]
        misses = _misses_below_capacity(search, others)
        if later := [each for each in misses if each.run.started > search.run.started]:
            problems[search.run.id] = (
                f"later measurements did not carry {evidence.describe_misses(later)}, which is below this capacity; "
                "run `labctl size` again"
            )
        elif misses:
            warnings[search.run.id].append(
                f"Earlier measurements did not carry {evidence.describe_misses(misses)}. The newer search is used."
            )
        warnings[search.run.id] += _higher_earlier_capacities(search, others)
    confirmations = [each.run for each in runs if each.run.confirms]
    scored = [each.run for each in runs if each.run.quality]
    return [
        sizing(
            [each.run for each in group.values()] + confirmations,
            rate=rate,
            problems=problems,
            warnings=warnings,
            other_runs=scored,
        )
        for group in reversed(groups.values())
    ]


def _shared_options(search: LoadedRun, rate: float | None) -> dict[str, Any]:
    options, varied = search.spec.as_file(_SHARED_OPTIONS if rate else (*_SHARED_OPTIONS, "rate")), search.run.varied
    options["set"] = {name: value for name, value in options["set"].items() if name not in varied}
    options["engine"] = None if "engine" in varied else options["engine"]
    options["url"] = None if search.spec.url_name else options["url"]
    return options


def _misses_below_capacity(search: LoadedRun, others: Sequence[LoadedRun]) -> list[Miss]:
    if not ((capacity := search.run.capacity) and capacity.per_s):
        return []
    # A miss inside the capacity's interval is to be expected.
    lowest = Load(rate=capacity.interval[0] or capacity.per_s)
    below = [each for other in others for each in other.entries if 0 < (each.point.load.rate or 0) <= lowest.value]
    # Copies are judged by the search's SLO, so that the benchmarks keep their own verdicts.
    copies = [each._replace(point=copy.copy(each.point)) for each in evidence.latest_at_each_load(below)]
    for each in copies:
        each.apply_slo(search.spec)
    misses = [*evidence.benchmark_misses(copies, has_slo=True), *evidence.search_misses(others, search.spec)]
    return [each for each in misses if each.contradicts(lowest)]


def _higher_earlier_capacities(search: LoadedRun, others: Sequence[LoadedRun]) -> Iterator[str]:
    for other in others:
        run = other.run
        if run.started < search.run.started and run.capacity and (lowest := run.capacity.interval[0]):
            misses = evidence.search_misses([search], other.spec)
            if any(each.contradicts(Load(rate=lowest)) for each in misses):
                yield (
                    f"An earlier search found {figure(run.capacity.per_s)} requests/s (run {run.id}). "
                    "The newer search is used."
                )
