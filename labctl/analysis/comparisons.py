"""Groups the runs that can be compared, and ranks them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from labctl.analysis import evidence
from labctl.analysis.evidence import Miss, differing
from labctl.analysis.loaded_runs import LoadedRun, PointOutcome, RunPoint, as_key
from labctl.spec.load import Targets
from labctl.studies.size.recommendation import monthly_cost, replicas_for

# A point whose throughput is at least this share of its requested rate counts as carrying that rate. The rest of the
# difference comes from random arrivals.
_KEPT_UP = 0.9
_NO_TARGETS = Targets()


@dataclass
class Series:
    """The points of one GPU under one set of conditions, oldest first."""

    label: str
    gpu: str
    entries: list[RunPoint]

    @cached_property
    def curve(self) -> list[RunPoint]:
        """The latest valid point at each load."""
        return evidence.latest_at_each_load(self.entries)

    @property
    def output_check_failed(self) -> bool:
        """Whether the latest run failed the output check."""
        return self.entries[-1].run.output_check_failed


class SeriesEvidence(NamedTuple):
    """What the measurements show about one series."""

    # The highest throughput that it sustained, and that no later measurement contradicts.
    best: RunPoint | None
    # A higher load that it once carried, and the later misses that overrule it.
    overruled: RunPoint | None
    later_misses: list[Miss]
    # Earlier misses at or below the load of `best`.
    earlier_misses: list[Miss]
    # Every point that carried its load, and that a later miss overrules.
    all_overruled: Sequence[RunPoint] = ()

    def overrules(self, entry: RunPoint) -> bool:
        return any(entry is each for each in self.all_overruled)


class ServingPlan(NamedTuple):
    """The copies of a measured deployment that are needed to serve a rate, and their cost."""

    copies: int
    replicas: int
    gpus: int
    cost_per_month: float | None


@dataclass
class Comparison:
    """The runs of one model under one workload."""

    workload: dict[str, Any]
    series: list[Series]
    # The conditions, other than the GPU, that are not the same for every series.
    differences: list[str]
    # The requests a second to serve. Without it, each series is ranked at the highest load that it carries.
    rate: float | None = None
    # The runs of `size` with this workload, whose capacities can contradict a benchmark.
    searches: Sequence[LoadedRun] = ()

    @property
    def entries(self) -> list[RunPoint]:
        return [entry for series in self.series for entry in series.entries]

    def outcome(self, entry: RunPoint) -> PointOutcome:
        return entry.outcome(has_slo=bool(self.slo))

    @property
    def series_heading(self) -> str:
        return "variant" if any(entry.run.variant for entry in self.entries) else "GPU"

    @property
    def title(self) -> str:
        rest = dict(self.workload)
        lengths = [
            f"{rest.pop(f'{side}put_tokens')} tokens {side}" for side in ("in", "out") if f"{side}put_tokens" in rest
        ]
        model = rest.pop("model")
        points = (entry.point for entry in self.entries)
        if by_turn := next((point.input_tokens_by_turn for point in points if point.input_tokens_by_turn), None):
            lengths.append(f"input growing to {by_turn[-1]:.0f} tokens")
        return ", ".join([model, *lengths, *(f"{name.replace('_', ' ')} {value}" for name, value in rest.items())])

    @cached_property
    def has_mixed_slos(self) -> bool:
        specs = [entry.loaded.spec for entry in self.entries]
        first = specs[0]
        return any(spec.slo != first.slo or (spec.slo and spec.percentile != first.percentile) for spec in specs)

    @cached_property
    def targets(self) -> Targets:
        """The SLO and its percentile. There is no SLO unless all the runs have the same."""
        spec = self.series[0].entries[0].loaded.spec
        return spec if spec.slo and not self.has_mixed_slos else _NO_TARGETS

    @property
    def slo(self) -> dict[str, float]:
        """The limits, in seconds."""
        return self.targets.slo

    @cached_property
    def by_cost(self) -> bool:
        """Whether every series that can be ranked has a price."""
        bests = [each.best for each in self.standings.values() if each.best]
        return all(each.run.price_per_hour if self.rate else each.point.cost_per_mtok for each in bests)

    @cached_property
    def standings(self) -> dict[str, SeriesEvidence]:
        """Keyed by the label of a series."""
        deployments: dict[str, list[RunPoint]] = defaultdict(list)
        for series in self.series:
            deployments[series.entries[0].loaded.deployment] += series.entries
        standings = {}
        for series in self.series:
            key = series.entries[0].loaded.deployment
            searches = [each for each in self.searches if each.deployment == key]
            standings[series.label] = self._standing(series, deployments[key], searches)
        return standings

    def _standing(self, series: Series, same_deployment: list[RunPoint], searches: list[LoadedRun]) -> SeriesEvidence:
        if series.output_check_failed:
            return SeriesEvidence(None, None, [], [])
        has_slo = bool(self.slo)
        limits = list(evidence.search_misses(searches, self.targets))
        judged = [each for each in same_deployment if each.outcome(has_slo) in ("carried", "missed")]
        current = evidence.benchmark_misses(evidence.latest_at_each_load(judged), has_slo) + limits

        def later_misses(entry: RunPoint) -> list[Miss]:
            return [each for each in current if each.order > entry.order and each.contradicts(entry.point.load)]

        def throughput(entry: RunPoint | None) -> float:
            return (entry.point.requests_per_s or 0) if entry else 0

        carried = [each for each in series.entries if each.outcome(has_slo) == "carried"]
        not_overruled = [each for each in evidence.latest_at_each_load(carried) if not later_misses(each)]
        best = max(not_overruled, key=throughput, default=None)
        all_overruled = [each for each in carried if later_misses(each)]
        higher = [each for each in all_overruled if throughput(each) > throughput(best)]
        overruled = max(higher, key=throughput, default=None)
        every_miss = evidence.benchmark_misses(same_deployment, has_slo) + limits
        earlier = [each for each in every_miss if best and each.contradicts(best.point.load)]
        return SeriesEvidence(best, overruled, later_misses(overruled) if overruled else [], earlier, all_overruled)

    def serving(self, entry: RunPoint | None) -> ServingPlan | None:
        """What serves the comparison's rate, if it has one. `entry` is a point that carried its load."""
        if not (self.rate and entry and (measured := entry.point.requests_per_s)):
            return None
        asked, run = entry.point.load.rate, entry.run
        copies = replicas_for(self.rate, asked if asked and measured >= _KEPT_UP * asked else measured)
        cost = monthly_cost(copies, run.price_per_hour)
        return ServingPlan(copies, copies * entry.loaded.spec.replicas, copies * run.gpu_count, cost)

    def score(self, entry: RunPoint | None) -> tuple[float, float]:
        """Lower is better. The second figure breaks ties."""
        if not entry:
            return float("inf"), 0
        gpus_per_request = entry.run.gpu_count / (entry.point.requests_per_s or 1)
        if serving := self.serving(entry):
            return (serving.cost_per_month or 0) if self.by_cost else serving.gpus, gpus_per_request
        return (entry.point.cost_per_mtok or 0) if self.by_cost else gpus_per_request, 0

    @cached_property
    def ranking(self) -> list[tuple[Series, RunPoint | None]]:
        """The winner comes first. The order is by cost if all have a price, and otherwise by the number of GPUs."""
        bests = [(series, self.standings[series.label].best) for series in self.series]
        return sorted(bests, key=lambda pair: self.score(pair[1]))


def compare(runs: Sequence[LoadedRun], rate: float | None = None) -> list[Comparison]:
    """Takes runs with the oldest first. Returns one comparison for each workload, the latest first."""
    groups: dict[str, list[RunPoint]] = {}
    searches = defaultdict(list)
    for each in runs:
        key = as_key(each.workload)
        if each.entries:
            groups[key] = groups.pop(key, [])
            groups[key] += each.entries
        elif each.run.capacity:
            searches[key].append(each)
    return [_comparison(group, rate, searches[key]) for key, group in reversed(groups.items())]


def _comparison(entries: list[RunPoint], rate: float | None, searches: Sequence[LoadedRun]) -> Comparison:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.run.label, as_key(entry.conditions)].append(entry)
    firsts = [group[0] for group in groups.values()]
    differences = _differences(firsts)
    series: list[Series] = []
    for group in groups.values():
        first, shown = group[0], differences
        if first.run.variant or first.loaded.spec.url_name:  # Its name is enough, unless another series has it too.
            shown = _differences([each for each in firsts if each.run.label == first.run.label])
        conditions = first.conditions
        label = " ".join([first.run.label, *(f"{name}={conditions[name]}" for name in shown if name in conditions)])
        if any(each.label == label for each in series):  # Such as the settings 1 and "1".
            label += f" ({len(series) + 1})"
        series.append(Series(label, first.run.gpu, group))
    series.sort(key=lambda each: each.label)
    return Comparison(entries[0].loaded.workload, series, differences, rate, searches)


def _differences(entries: Sequence[RunPoint]) -> list[str]:
    differences = differing([each.conditions for each in entries])
    # Different GPUs are always different devices. The device is worth showing only if one GPU name covers two.
    devices = {(each.run.gpu, each.conditions.get("device")) for each in entries}
    if len(devices) == len({each.run.gpu for each in entries}):
        return [name for name in differences if name != "device"]
    return differences
