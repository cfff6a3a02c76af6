"""What a reader must know before trusting a ranking. Benchmarks and sizings share these warnings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from labctl.core.formatting import figure
from labctl.core.results import Point, Run

NONSENSE = "its model produced nonsense in the output check"
# Rivals did different work if their answers' lengths, or their cache hit rates, are further apart than these.
_LENGTH_SHARE = 0.10
_CACHE_HIT_RATE = 0.10


def of_run(run: Run, points: Sequence[Point]) -> list[str]:
    """The run's notes, and the warnings of those points that the conclusion rests on."""
    found = list(run.notes)
    if run.status in ("failed", "interrupted"):
        found.append(f"Run {run.id} did not finish ({run.status}).")
    loads = defaultdict(list)
    for point in points:
        for warning in point.warnings:
            loads[warning].append(f"{point.load.kind} {float(f'{point.load.value:.4g}'):g}")
    return found + [f"At {', '.join(where)}, {warning}." for warning, where in loads.items()]


def unequal_work(point: Point, rivals: Sequence[Point]) -> Iterator[str]:
    """Where `point` had an easier job than one of its rivals."""
    longest = max((each.output_tokens.mean or 0 for each in rivals), default=0)
    if (tokens := point.output_tokens.mean) and tokens < (1 - _LENGTH_SHARE) * longest:
        yield (
            f"Its answers were shorter than a rival's ({figure(tokens)} tokens against {figure(longest)}), "
            "which raises its requests/s."
        )
    lowest = min((each.cache_hit_rate for each in rivals if each.cache_hit_rate is not None), default=1)
    if (hits := point.cache_hit_rate) and hits > lowest + _CACHE_HIT_RATE:
        yield f"More of its input came from the prefix cache than a rival's did ({hits:.0%} against {lowest:.0%})."


def lines(warnings: Mapping[str, Iterable[str]]) -> list[str]:
    """From each option's warnings, one line for each warning, which names the options that have it."""
    names = defaultdict(list)
    for name, own in warnings.items():
        for warning in dict.fromkeys(own):
            names[warning].append(name)
    return [f"Warning for {', '.join(each)}: {warning}" for warning, each in names.items()]
