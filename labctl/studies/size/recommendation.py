"""Turns measured capacities into replica counts, monthly costs and a recommendation."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from labctl.core.results import Interval, Point, Run
from labctl.metrics import caveats
from labctl.studies.quality.comparison import VariantQuality, judge
from labctl.studies.quality.quality_summary import rejection, verdict_warnings
from labctl.studies.size import Confirm, Size

HOURS_A_MONTH = 730


class Candidate(Struct, kw_only=True):
    """One variant. A replica is one engine, which may take several GPUs."""

    gpu: str
    model: str
    # As in `Run`.
    variant: str | None = None
    workload: str | None = None
    run: str | None = None
    capacity_per_s: float | None = None
    capacity_interval: Interval = (None, None)
    binding: str | None = None
    # How the capacity was found, as in `Capacity.basis`.
    basis: str | None = None
    replicas: int | None = None
    # The replica counts at the two ends of the capacity's confidence interval.
    replicas_interval: tuple[int | None, int | None] = (None, None)
    gpus: int | None = None
    # The share of these replicas' capacity that the rate leaves unused.
    headroom: float | None = None
    cost_per_month: float | None = None
    # Whether that many replicas were measured together at the rate, and met the SLO.
    confirmed: bool = False
    # With --min-agreement.
    quality: VariantQuality | None = None
    # Why it cannot be recommended.
    problem: str | None = None
    # Reasons to doubt its capacity.
    warnings: list[str] = []

    @property
    def label(self) -> str:
        return f"{self.gpu} {self.variant}" if self.variant else self.gpu


class Sizing(Struct, kw_only=True):
    recommended: str | None
    recommended_model: str | None
    recommended_variant: str | None = None
    # The lengths that --vary gave to all its searches.
    workload: str | None = None
    rate: float | None
    ranked_by: Literal["cost", "gpus"]
    # The best first.
    options: list[Candidate]
    runs: list[Run]

    @property
    def best(self) -> Candidate | None:
        return self.options[0] if self.recommended else None

    @property
    def searches(self) -> list[Run]:
        return [run for run in self.runs if run.study == Size.name]


def replicas_for(rate: float, capacity_per_s: float) -> int:
    return max(1, math.ceil(rate / capacity_per_s - 1e-9))


def monthly_cost(replicas: int, price_per_hour: float | None) -> float | None:
    """The price is that of one replica."""
    return replicas * price_per_hour * HOURS_A_MONTH if price_per_hour else None


def sizing(
    runs: Sequence[Run],
    skipped: Sequence[Candidate] = (),
    *,
    rate: float | None = None,
    problems: Mapping[str, str] | None = None,
    warnings: Mapping[str, Sequence[str]] | None = None,
    other_runs: Sequence[Run] = (),
) -> Sizing:
    """`runs` are searches under one workload and SLO, and the benchmarks that confirm them.

    `rate` overrides the rate of the searches. `problems` and `warnings` come from other runs, by the id of a search.
    `other_runs` may hold the reference of a search with --min-agreement.
    """
    searches = {run.id: run for run in runs if run.study == Size.name}
    rate = rate or next((each for run in searches.values() for each in Size.restore(run.spec).rate), None)
    largest_probes = {run.id: probes[0] for run in searches.values() if (probes := _steady_probes(run))}
    options = []
    for run in searches.values():
        confirmations = [each for each in runs if each.confirms == run.id]
        quality = judge(run, [*runs, *other_runs]) if run.spec.get("min_agreement") else None
        problem = (problems or {}).get(run.id) or (rejection(quality, run) if quality else None)
        option = _candidate(run, rate, confirmations, problem)
        option.warnings = [*(warnings or {}).get(run.id, ()), *(run.capacity.notes if run.capacity else ())]
        if quality:
            option.quality = quality
            option.warnings += verdict_warnings(quality, run)
        if run.id in largest_probes:
            option.warnings += caveats.unequal_work(largest_probes[run.id], list(largest_probes.values()))
        for each in confirmations:
            option.warnings += caveats.of_run(each, each.points)
        option.warnings += caveats.of_run(run, _steady_probes(run))
        options.append(option)
    by_cost = all(searches[str(each.run)].price_per_hour for each in options if not each.problem)

    def rank(option: Candidate) -> tuple[float, float]:
        if option.problem or not option.capacity_per_s:
            return math.inf, 0
        run = searches[str(option.run)]
        replica_cost = run.price_per_hour if by_cost and run.price_per_hour else run.gpu_count
        return replica_cost * (option.replicas or 1 / option.capacity_per_s), replica_cost / option.capacity_per_s

    options.sort(key=rank)
    best = next((each for each in options if not each.problem), None)
    return Sizing(
        recommended=best.gpu if best else None,
        recommended_model=best.model if best else None,
        recommended_variant=best.variant if best else None,
        workload=next((each.workload for each in (*options, *skipped)), None),
        rate=rate,
        ranked_by="cost" if by_cost and best else "gpus",
        options=[*options, *skipped],
        runs=list(runs),
    )


def _steady_probes(run: Run) -> list[Point]:
    """The valid, steady probes that the capacity is mostly based on, the largest first."""
    probes = [point for point in run.points if point.load.rate and point.valid and point.steady]
    return sorted(probes, key=lambda point: -point.ok)


def _candidate(run: Run, rate: float | None, confirmations: Sequence[Run], problem: str | None) -> Candidate:
    option = Candidate(gpu=run.gpu, model=run.model, variant=run.variant, workload=run.workload, run=run.id)
    if not (capacity := run.capacity):
        option.problem = (run.error or f"the search is {run.status}").splitlines()[0]
        return option
    option.capacity_per_s, option.capacity_interval, option.binding = (
        capacity.per_s,
        capacity.interval,
        capacity.binding,
    )
    option.basis = capacity.basis
    if capacity.problems or not capacity.per_s:
        option.problem = f"not valid: {capacity.problems[0]}" if capacity.problems else capacity.ended
    elif run.output_check_failed or problem:
        option.problem = caveats.NONSENSE if run.output_check_failed else problem
    elif rate:
        met_slo_by_replicas = {}
        for each in confirmations:
            for point in each.points:
                met_slo = bool(point.slo_met and not point.saturated)
                is_conclusive = point.valid and (point.saturated or point.slo_met is not None)
                # A pass says nothing about a higher rate, and a miss nothing about a lower one.
                if is_conclusive and (point.load.value >= rate if met_slo else point.load.value <= rate):
                    met_slo_by_replicas[Confirm.restore(each.spec).replicas] = met_slo
        too_few = max((count for count, met_slo in met_slo_by_replicas.items() if not met_slo), default=0)
        option.replicas = replicas = max(replicas_for(rate, capacity.per_s), too_few + 1)
        most, fewest = (replicas_for(rate, end) if end else None for end in capacity.interval)
        option.replicas_interval = fewest and max(fewest, too_few + 1), most and max(most, replicas)
        option.gpus, option.headroom = replicas * run.gpu_count, 1 - rate / (replicas * capacity.per_s)
        option.cost_per_month = monthly_cost(replicas, run.price_per_hour)
        option.confirmed = met_slo_by_replicas.get(replicas, False)
    return option
