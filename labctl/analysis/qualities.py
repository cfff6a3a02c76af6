"""The quality comparisons in a store."""

from collections.abc import Sequence

from labctl.core.notation import short_name
from labctl.core.results import Run
from labctl.studies.quality.comparison import QualityResult, command_key, judge, reference_of


def qualities(runs: Sequence[Run]) -> list[QualityResult]:
    """One for each command that scored its variants, the latest first. `runs` are in order of their start."""
    commands: dict[str, list[Run]] = {}
    for run in runs:
        if run.quality:
            reference = reference_of(run, runs) or run
            members = commands.setdefault(reference.id, [reference])
            members += [] if run is reference else [run]
    results = []
    for members in reversed(commands.values()):
        members += [run for run in runs if not run.quality and _was_to_be_scored_with(run, members[0])]
        rows = [judge(run, members) for run in members]
        for row in rows if len({run.model for run in members}) > 1 else ():
            row.name = f"{short_name(row.model)} {row.name}"
        results.append(QualityResult(min_agreement=members[0].spec.get("min_agreement"), variants=rows, runs=members))
    return results


def _was_to_be_scored_with(run: Run, reference: Run) -> bool:
    is_alike = run.spec.get("min_agreement") == reference.spec.get("min_agreement")
    return is_alike and command_key(run) == command_key(reference)
