"""Compares one run with an earlier one, for `labctl report --baseline`."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from labctl.analysis.evidence import differing
from labctl.analysis.loaded_runs import LoadedRun
from labctl.analysis.regression import Difference, differences, lacks_throughput
from labctl.core.errors import InputError
from labctl.core.formatting import TextTable, figure
from labctl.core.results import Point, Run
from labctl.metrics import caveats
from labctl.studies.study_table import study_of

_VERDICT_LABELS = {"worse": "WORSE", "too few requests": "too few"}


class BaselineVerdict(Struct):
    baseline: str
    run: str
    outcome: Literal["passed", "regression", "inconclusive", "not valid"]
    regression: bool
    # Why the run cannot pass, whatever its figures are.
    problems: list[str]
    # Where there is too little data to rule out a large regression.
    inconclusive: list[str]
    warnings: list[str]
    # The conditions that are not the same in both.
    changed: list[str]
    differences: list[Difference]


def judge(baseline: Run, candidates: Sequence[Run], tolerance: float) -> BaselineVerdict:
    """Judges the latest candidate that has the baseline's workload. It prefers the same GPU, then the same variant."""
    if not study_of(baseline).has_chosen_loads:
        raise InputError(f"--baseline compares benchmarks, but {baseline.id} is a run of {baseline.study}")
    reference = LoadedRun(baseline)
    others = [LoadedRun(run) for run in candidates if run.id != baseline.id and study_of(run).has_chosen_loads]
    if not (comparable := [each for each in others if each.workload == reference.workload]):
        why = ""
        if others:
            why = f": {others[-1].run.id} differs in {', '.join(differing([reference.workload, others[-1].workload]))}"
        raise InputError(f"no other run has the model and the workload of {baseline.id}{why}; repeat its options")
    same_gpu = [each for each in comparable if each.run.gpu == baseline.gpu]
    latest = ([each for each in same_gpu if each.run.variant == baseline.variant] or same_gpu or comparable)[-1]
    run = latest.run
    old, new = ({point.load: point for point in each.points} for each in (baseline, run))
    problems = [f"the run is {run.status}"] if run.status != "complete" else []
    problems += [caveats.NONSENSE] if run.output_check_failed else []
    problems += [f"{load} is not valid: {point.problems[0]}" for load, point in new.items() if not point.valid]
    pairs = [(old[load], new[load]) for load in old if load in new and old[load].valid and new[load].valid]
    if not pairs and not problems:
        raise InputError(f"{baseline.id} and {run.id} have no load at which both are valid; measure the same loads")
    conditions = [each.entries[0].conditions | {"gpu": each.run.gpu} for each in (reference, latest) if each.entries]
    changes = differences(pairs, tolerance)
    regression = any(each.verdict == "worse" for each in changes)
    reasons = _inconclusive_reasons(pairs, changes)
    return BaselineVerdict(
        baseline=baseline.id,
        run=run.id,
        outcome="regression" if regression else "not valid" if problems else "inconclusive" if reasons else "passed",
        regression=regression,
        problems=problems,
        inconclusive=reasons,
        warnings=_warnings(baseline, run, pairs),
        changed=differing(conditions),
        differences=changes,
    )


def _inconclusive_reasons(pairs: Sequence[tuple[Point, Point]], changes: Sequence[Difference]) -> list[str]:
    reasons = []
    for old, new in pairs:
        at_load = [each for each in changes if each.load == old.load]
        if names := [each.figure for each in at_load if each.inconclusive]:
            reasons.append(
                f"at {old.load}, {old.ok} and {new.ok} requests cannot rule out a regression in {', '.join(names)}"
            )
        if lacks_throughput(old, new):
            reasons.append(f"at {old.load}, throughput was not measured in both runs, which needs a steady window")
        elif not at_load:
            reasons.append(f"at {old.load}, the runs have no figure in common")
    return reasons


def _warnings(baseline: Run, run: Run, pairs: Sequence[tuple[Point, Point]]) -> list[str]:
    warnings = caveats.of_run(run, [new for _, new in pairs])
    warnings += [warning for old, new in pairs for warning in caveats.unequal_work(new, [old])]
    compared = {old.load for old, _ in pairs}
    if left_out := [str(point.load) for point in baseline.points if point.load not in compared]:
        warnings.append(f"It was not compared at {', '.join(left_out)}, where one of the runs has no valid point.")
    if run.started < baseline.started:
        warnings.append("It is older than the baseline.")
    return caveats.lines({"the baseline": caveats.of_run(baseline, [old for old, _ in pairs]), "the run": warnings})


def table(verdict: BaselineVerdict) -> TextTable:
    def change(each: Difference, amount: float | None) -> str:
        return "?" if amount is None else f"{amount / each.baseline:+.0%}" if each.baseline else f"{amount:+.2g}"

    rows = [
        [
            *(f"{each.load.value:g}", each.figure, figure(each.baseline), figure(each.value)),
            *(change(each, each.value - each.baseline), " to ".join(change(each, end) for end in each.interval)),
            "INCONCLUSIVE" if each.inconclusive else _VERDICT_LABELS.get(each.verdict, each.verdict),
        ]
        for each in verdict.differences
    ]
    return TextTable(["load", "figure", "baseline", "run", "change", "interval", ""], rows, (1, 6))
