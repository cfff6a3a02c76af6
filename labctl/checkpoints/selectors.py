"""The names and the order of checkpoints, and the meaning of selectors such as @latest."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from labctl.checkpoints import metric_direction
from labctl.checkpoints.metric_direction import Direction, MetricRanking
from labctl.core.errors import InputError
from labctl.core.results import Checkpoint

INFO = "checkpoint_info.json"
NAME = re.compile(r"(checkpoint[-_]|actor_checkpoint_|model_)(\d{1,18})")
ROUND = re.compile(r"(.+)_round_(\d{1,9})")
SELECTOR = re.compile(r"(.+)@(latest|all|best:.+|round:\d{1,9})", re.IGNORECASE)


def in_order(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Sorts by experiment, then round folder, then step, because each round may count its steps from zero."""

    def sort_key(each: Checkpoint) -> tuple[str, int, int, str]:
        folder = ROUND.fullmatch(each.path.rpartition("/")[0].rpartition("/")[2])
        return each.experiment, int(folder[2]) if folder else -1, each.step, each.path

    return sorted(checkpoints, key=sort_key)


def by_series(checkpoints: Sequence[Checkpoint]) -> list[list[Checkpoint]]:
    """A series has one name prefix and one folder. The round folders of an experiment count as one folder."""
    series: dict[tuple[PurePath, bool, str, str], list[Checkpoint]] = {}
    for each in checkpoints:
        path = PurePath(each.path)
        in_round = bool(ROUND.fullmatch(path.parent.name))
        folder = path.parent.parent if in_round else path.parent
        series.setdefault((folder, in_round, each.experiment, name_prefix(each)), []).append(each)
    return list(series.values())


def name_prefix(checkpoint: Checkpoint) -> str:
    return PurePath(checkpoint.path).name.rstrip("0123456789")


def problem(checkpoint: Checkpoint) -> str | None:
    """Returns why the checkpoint cannot be used as a model, or None if it can."""
    return checkpoint.incomplete or checkpoint.unknown_layout


def metric_names(checkpoints: Sequence[Checkpoint]) -> list[str]:
    return sorted({name for each in checkpoints for name in each.metrics})


def best(checkpoints: Sequence[Checkpoint], metric: str, direction: Direction) -> Checkpoint | None:
    """If several have the best value, the latest one wins."""
    rated = [each for each in reversed(checkpoints) if metric in each.metrics]
    return (min if direction == "min" else max)(rated, key=lambda each: each.metrics[metric], default=None)


def requested_ranking(request: str, checkpoints: Sequence[Checkpoint], folder: str, option: str) -> MetricRanking:
    """Refuses a metric that no checkpoint has, or whose direction is not certain.

    `option` is the text that comes before the metric in a command, for use in the error message.
    """
    ranking = metric_direction.parse(request, checkpoints)
    if ranking.metric not in (names := metric_names(checkpoints)):
        known = f"they have {', '.join(names)}" if names else "`labctl checkpoints annotate` adds one"
        raise InputError(f"no checkpoint in {folder} has the metric {ranking.metric}; {known}")
    if not ranking.direction:
        raise InputError(f"{ranking}. Use {option}min:{ranking.metric} or {option}max:{ranking.metric}")
    return ranking


def select(checkpoints: Sequence[Checkpoint], selector: str, folder: str) -> tuple[list[Checkpoint], list[str]]:
    """Returns the checkpoints that `selector` selects from a sorted list, and notes on how they were chosen."""
    kind, _, argument = selector.partition(":")
    if (kind := kind.lower()) == "round":
        checkpoints = [each for each in checkpoints if each.round == int(argument)]
    if not (usable := [each for each in checkpoints if not problem(each)]):
        of_round = f" of round {argument}" if kind == "round" else ""
        example = f" ({checkpoints[-1].path}: {problem(checkpoints[-1])})" if checkpoints else ""
        raise InputError(f"{folder} holds no complete checkpoint{of_round} that labctl can load{example}")
    notes = []
    if unknown := [each for each in checkpoints if each.unknown_layout]:
        notes.append(
            f"Skipped {len(unknown)} checkpoint(s) in a layout that labctl cannot load, "
            f"such as {unknown[-1].path}: {unknown[-1].unknown_layout}."
        )
    if kind == "all":
        return usable, notes
    if kind == "best":
        ranking = requested_ranking(argument, usable, folder, f"{folder}@best:")
        assert ranking.direction
        winner = best(usable, ranking.metric, ranking.direction)
        assert winner
        notes.append(f"{ranking}. The best is {winner.path}, with {winner.metrics[ranking.metric]:g}.")
        return [winner], notes
    if len(experiments := sorted({each.experiment for each in usable})) > 1:
        raise InputError(
            f"{folder} holds the experiments {', '.join(experiments)}; name one, as {folder}/{experiments[-1]}"
        )
    if len(prefixes := sorted({f"{name_prefix(each)}N" for each in usable})) > 1:
        notes.append(f"{folder} holds the series {', '.join(prefixes)}. The latest of all is {usable[-1].path}.")
    return usable[-1:], notes
