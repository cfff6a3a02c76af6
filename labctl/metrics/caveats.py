"""Warnings that the reader of a ranking needs. Benchmarks and sizings share them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from labctl.core.formatting import figure, load_value
from labctl.core.results import Point, Run

NONSENSE = "its model produced nonsense in the output check"
# Two options did different work if their answer lengths, or their cache hit rates, differ by more than these.
_LENGTH_SHARE = 0.10
_CACHE_HIT_RATE = 0.10


def of_run(run: Run, points: Sequence[Point]) -> list[str]:
    """Returns the run's notes, and the warnings of the points that a conclusion is based on."""
    notes = list(run.notes)
    if run.status in ("failed", "interrupted"):
        notes.append(f"Run {run.id} did not finish ({run.status}).")
    loads = [(f"{point.load.kind} {load_value(point.load.value)}", point.warnings) for point in points]
    return notes + [f"At {where}, {warning}." for warning, where in _by_warning(loads).items()]


def unequal_work(point: Point, others: Sequence[Point]) -> Iterator[str]:
    """Warns if `point` had less work to do than one of the points that it is compared with."""
    longest = max((each.output_tokens.mean or 0 for each in others), default=0)
    if (tokens := point.output_tokens.mean) and tokens < (1 - _LENGTH_SHARE) * longest:
        yield (
            f"Its answers were shorter than another option's ({figure(tokens)} tokens against {figure(longest)}), "
            "which raises its requests/s."
        )
    lowest = min((each.cache_hit_rate for each in others if each.cache_hit_rate is not None), default=1)
    if (hits := point.cache_hit_rate) and hits > lowest + _CACHE_HIT_RATE:
        yield f"Its prefix cache hit rate was higher than another option's ({hits:.0%} against {lowest:.0%})."


def lines(warnings: Mapping[str, Iterable[str]]) -> list[str]:
    """Takes the warnings of each option. Returns one line for each warning, naming the options that have it."""
    return [f"Warning for {names}: {warning}" for warning, names in _by_warning(warnings.items()).items()]


def _by_warning(warnings: Iterable[tuple[str, Iterable[str]]]) -> dict[str, str]:
    """Takes names with their warnings. Returns each warning with the list of the names that have it."""
    names = defaultdict(list)
    for name, own in warnings:
        for warning in dict.fromkeys(own):
            names[warning].append(name)
    return {warning: ", ".join(each) for warning, each in names.items()}
