"""Which checkpoints `prune` keeps for their age and their metrics, and why."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from labctl.checkpoints import metric_direction, selectors
from labctl.checkpoints.metric_direction import Direction, MetricRanking
from labctl.core.results import Checkpoint


def rankings(requests: Sequence[str], checkpoints: Sequence[Checkpoint], where: str) -> list[MetricRanking]:
    """Returns the requested metrics. For a series that has none of them, it adds all of that series' metrics."""
    requested = [selectors.requested_ranking(request, checkpoints, where, "--best ") for request in requests]
    names = {ranking.metric for ranking in requested}
    unranked = [
        each
        for series in selectors.by_series(checkpoints)
        if names.isdisjoint(selectors.metric_names(series))
        for each in series
    ]
    return requested + [metric_direction.infer(name, checkpoints) for name in selectors.metric_names(unranked)]


def reasons_to_keep(
    checkpoints: Sequence[Checkpoint],
    keep: int,
    rankings: Sequence[MetricRanking],
    delete_incomplete: bool,
    not_understood: Mapping[str, str],
) -> dict[str, list[str]]:
    """Returns the reasons by path. A checkpoint that is `not_understood` may be unusable, so `keep` ignores it."""
    reasons = defaultdict(list, {path: [reason] for path, reason in not_understood.items()})
    for series in selectors.by_series(checkpoints):
        usable = [each for each in series if not selectors.problem(each)]
        for each in [each for each in usable if each.path not in not_understood][-keep:]:
            reasons[each.path].append(f"among the newest {keep} of {selectors.name_prefix(each)}N")
        for path, reason in _best(usable, rankings):
            reasons[path].append(reason)
        for each in series:
            if each.incomplete and each.path not in not_understood:
                if not usable:
                    reasons[each.path].append(f"incomplete ({each.incomplete}), but its series has no complete one")
                elif not delete_incomplete:
                    reasons[each.path].append(f"incomplete ({each.incomplete}); --incomplete deletes it")
    return dict(reasons)


def _best(series: Sequence[Checkpoint], rankings: Sequence[MetricRanking]) -> Iterator[tuple[str, str]]:
    for ranking in rankings:
        for direction in [ranking.direction] if ranking.direction else get_args(Direction):
            if winner := selectors.best(series, ranking.metric, direction):
                end = "lowest" if direction == "min" else "highest"
                yield winner.path, f"{end} {ranking.metric} ({winner.metrics[ranking.metric]:g})"
