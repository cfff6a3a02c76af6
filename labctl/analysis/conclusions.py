"""Puts the result of a comparison into words: which option wins, and what the reader should know about that."""

from collections.abc import Iterator

from labctl.analysis import evidence
from labctl.analysis.comparisons import Comparison, Series
from labctl.analysis.loaded_runs import PointOutcome, RunPoint
from labctl.core.formatting import figure
from labctl.core.point_figures import generates
from labctl.metrics import caveats
from labctl.studies.summary import slo_text

# The outcomes of points that do not show whether the deployment can carry their load.
_UNDECIDED: dict[PointOutcome, str] = {
    "slo_unknown": (
        "The SLO cannot be judged for {}: the results lack the per-request timings that it needs, and their "
        "percentiles do not decide it."
    ),
    "no_throughput": (
        "Throughput and cost were not measured for {}: there was no steady window. Measure again with a longer "
        "--duration."
    ),
}


def headline(comparison: Comparison) -> str:
    series, best = comparison.ranking[0]
    conditions = f"With {slo_text(comparison.targets)}" if comparison.slo else "With no SLO"
    if not best:
        return f"{conditions}, {_why_no_winner(comparison)}."
    has_rivals = any(entry or _carries_nothing(comparison, each) for each, entry in comparison.ranking[1:])
    carries = f"carries {figure(best.point.requests_per_s)} requests/s"
    if serving := comparison.serving(best):
        claim = " is the cheapest" if comparison.by_cost else " needs the fewest GPUs"
        cost = f", at {figure(serving.cost_per_month)} a month" if serving.cost_per_month else ""
        replicas = "1 replica" if serving.replicas == 1 else f"{serving.replicas} replicas"
        gpus = f" on {serving.gpus} GPUs" if serving.gpus != serving.replicas else ""
        return (
            f"{conditions}, {series.label}{claim if has_rivals else ''} for {comparison.rate:g} requests/s: "
            f"{replicas}{gpus}{cost}."
        )
    claim = " is the cheapest: it" if comparison.by_cost else " is the fastest per GPU: it"
    tokens = "tokens" if generates([best.point]) else "input tokens"
    cost = f", at {figure(best.point.cost_per_mtok)} per million {tokens}" if best.point.cost_per_mtok else ""
    return f"{conditions}, {series.label}{claim if has_rivals else ''} {carries}{cost}."


def why_no_load(comparison: Comparison, series: Series) -> str:
    """The text for the "carries" column of a series that has no load to show there."""
    if series.output_check_failed:
        return "nonsense"
    return "none" if _carries_nothing(comparison, series) else "unknown"


def _carries_nothing(comparison: Comparison, series: Series) -> bool:
    outcomes = _outcomes(comparison, series)
    return "missed" in outcomes and not outcomes & _UNDECIDED.keys()


def _outcomes(comparison: Comparison, series: Series) -> set[PointOutcome]:
    outcomes = set(map(comparison.outcome, series.curve))
    return outcomes | {"missed"} if comparison.standings[series.label].overruled else outcomes


def _why_no_winner(comparison: Comparison) -> str:
    outcomes = set().union(*(_outcomes(comparison, series) for series in comparison.series))
    if "slo_unknown" in outcomes:
        return "no GPU can be recommended, because the SLO cannot be judged from these results"
    if "no_throughput" in outcomes:
        return "no GPU can be recommended, because throughput was not measured"
    if any(series.output_check_failed for series in comparison.series):
        return "no GPU can be recommended"
    if "missed" not in outcomes:
        return "no GPU can be recommended, because no point is valid"
    why = "misses the SLO" if comparison.slo else "fails over 1% of its requests"
    return f"no GPU carries any load that was measured: each point {why}, is saturated or is overruled by a later one"


def qualifications(comparison: Comparison) -> Iterator[str]:
    """Yields what the reader must know to trust the headline, the most serious first."""
    for series, _ in comparison.ranking:
        if series.output_check_failed:
            yield f"{series.label} is not ranked: {caveats.NONSENSE}."
        yield from _contradictions(comparison, series)
    yield from caveats.lines({each.label: _warnings(comparison, each, best) for each, best in comparison.ranking})
    yield from _excluded_points(comparison)
    yield from _ranking_limits(comparison)
    if comparison.has_mixed_slos:
        yield "These runs had different SLOs, so none was applied: pass --slo."
    if comparison.differences:
        yield f"These runs differ in {', '.join(comparison.differences)}."


def _contradictions(comparison: Comparison, series: Series) -> Iterator[str]:
    best, overruled, later, earlier, _ = comparison.standings[series.label]
    if overruled:
        yield (
            f"{series.label} carried {overruled.point.load} in run {overruled.run.id}, but later did not carry "
            f"{evidence.describe_misses(later)}. The newer measurement is used."
        )
    if best and earlier:
        yield (
            f"{series.label} earlier did not carry {evidence.describe_misses(earlier)}, but then carried "
            f"{best.point.load} in run {best.run.id}. The newer measurement is used."
        )
    if best and not comparison.slo:
        lower = [each.point for each in series.curve if each.point.load.value <= best.point.load.value]
        if missed := [str(point.load) for point in lower if point.slo_met is False]:
            yield f"{series.label} missed its run's own SLO at {', '.join(missed)}."


def _warnings(comparison: Comparison, series: Series, best: RunPoint | None) -> Iterator[str]:
    """The warnings of the point that the series is ranked by, and of the next higher load, which set its limit."""
    higher = [each for each in series.curve if not best or each.point.load.value > best.point.load.value]
    limiting = [each for each in higher if comparison.outcome(each) == "missed"][:1]
    for entry in filter(None, [best, *limiting]):
        yield from caveats.of_run(entry.run, [entry.point])
    if best:
        yield from caveats.unequal_work(best.point, [each.point for _, each in comparison.ranking if each])
    else:
        yield from caveats.of_run(series.entries[-1].run, [])


def _excluded_points(comparison: Comparison) -> Iterator[str]:
    for outcome, sentence in _UNDECIDED.items():
        places = []
        for series in comparison.series:
            if loads := [str(each.point.load) for each in series.curve if comparison.outcome(each) == outcome]:
                places.append(f"{series.label} at {', '.join(loads)}")
        if places:
            yield sentence.format("; ".join(places))
    for series in comparison.series:
        if invalid := [entry.point for entry in series.entries if not entry.point.valid]:
            yield (
                f"{len(invalid)} point(s) of {series.label} were NOT VALID, and were left out. "
                f"The latest, at {invalid[-1].load}: {'; '.join(invalid[-1].problems)}."
            )


def _ranking_limits(comparison: Comparison) -> Iterator[str]:
    ranked = [(series, entry) for series, entry in comparison.ranking if entry]
    if not ranked:
        return
    best, serving = ranked[0][1], comparison.serving(ranked[0][1])
    if serving and serving.copies > 1:
        yield (
            f"The deployment that was measured carries {figure(best.point.requests_per_s)} requests/s; that "
            f"{serving.copies} of them carry {serving.copies} times as much is an estimate."
        )
    if not serving and (len(ranked) > 1 or best.point.cost_per_mtok):
        yield (
            f"This {'ranking' if len(ranked) > 1 else 'cost'} assumes full use: each GPU runs all the time at the "
            "highest load that it carried. Pass --rate to rank by the cost of serving your load."
        )
    if not comparison.by_cost and len(ranked) > 1:
        yield "Not every GPU has a price, so cost was not compared: pass --price GPU=AMOUNT."
    if comparison.slo and not (attainment := best.point.intervals.get("slo_attainment")):
        yield "It was judged by the percentiles of a summary, because it has no per-request records."
    elif comparison.slo and attainment and (attainment[0] or 0) * 100 < comparison.targets.percentile:
        yield f"Its {best.point.ok + best.point.failed} requests are too few to be sure that it meets the SLO there."
    if len(ranked) > 1:
        label, second = ranked[1][0].label, ranked[1][1]
        if serving and comparison.score(best)[0] == comparison.score(second)[0]:
            yield f"{label} ties with it, but carries less per GPU."
        elif not serving and _too_close(best, second, comparison.by_cost):
            yield f"{label} is within the uncertainty of that result, so it may be as good."
    if untested := [series.label for series, entry in ranked if entry is series.curve[-1]]:
        yield f"No higher load was measured on {', '.join(untested)}, which may carry more."


def _too_close(first: RunPoint, second: RunPoint, by_cost: bool) -> bool:
    def interval(entry: RunPoint) -> list[float]:
        divisor = (entry.run.price_per_hour or 1) if by_cost else entry.run.gpu_count
        return [
            (end or entry.point.requests_per_s or 0) / divisor
            for end in entry.point.intervals.get("requests_per_s", (0, 0))
        ]

    return interval(first)[0] <= interval(second)[1]
