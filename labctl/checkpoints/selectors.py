"""The names and the order of a training's checkpoints, and which of them a selector such as @latest means."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from labctl.checkpoints import metric_direction
from labctl.checkpoints.metric_direction import Direction, Ranking
from labctl.core.errors import InputError
from labctl.core.results import Checkpoint

INFO = "checkpoint_info.json"
NAME = re.compile(r"(checkpoint[-_]|actor_checkpoint_|model_)(\d{1,18})")
ROUND = re.compile(r"(.+)_round_(\d{1,9})")
SELECTOR = re.compile(r"(.+)@(latest|all|best:.+|round:\d{1,9})", re.IGNORECASE)


def in_order(found: Sequence[Checkpoint]) -> list[Checkpoint]:
    """A round that has a folder of its own may count its steps from the start."""

    def place(each: Checkpoint) -> tuple[str, int, int, str]:
        folder = ROUND.fullmatch(each.path.rpartition("/")[0].rpartition("/")[2])
        return each.experiment, int(folder[2]) if folder else -1, each.step, each.path

    return sorted(found, key=place)


def by_series(found: Sequence[Checkpoint]) -> list[list[Checkpoint]]:
    """A series has one name prefix and one folder. The round folders of an experiment count as one folder."""
    series: dict[tuple[PurePath, bool, str, str], list[Checkpoint]] = {}
    for each in found:
        path = PurePath(each.path)
        in_round = bool(ROUND.fullmatch(path.parent.name))
        folder = path.parent.parent if in_round else path.parent
        series.setdefault((folder, in_round, each.experiment, name_prefix(each)), []).append(each)
    return list(series.values())


def name_prefix(checkpoint: Checkpoint) -> str:
    return PurePath(checkpoint.path).name.rstrip("0123456789")


def problem(checkpoint: Checkpoint) -> str | None:
    """Why it cannot be used as a model."""
    return checkpoint.incomplete or checkpoint.unknown_layout


def metric_names(found: Sequence[Checkpoint]) -> list[str]:
    return sorted({name for each in found for name in each.metrics})


def best(found: Sequence[Checkpoint], metric: str, direction: Direction) -> Checkpoint | None:
    """Of equals, the latest."""
    rated = [each for each in reversed(found) if metric in each.metrics]
    return (min if direction == "min" else max)(rated, key=lambda each: each.metrics[metric], default=None)


def requested_ranking(request: str, found: Sequence[Checkpoint], where: str, option: str) -> Ranking:
    """Refuses a metric that no checkpoint has, or whose direction is not certain. `option` precedes it in a command."""
    ranking = metric_direction.parse(request, found)
    if ranking.metric not in (names := metric_names(found)):
        known = f"they have {', '.join(names)}" if names else "`labctl checkpoints annotate` adds one"
        raise InputError(f"no checkpoint in {where} has the metric {ranking.metric}; {known}")
    if not ranking.direction:
        raise InputError(f"{ranking}. Use {option}min:{ranking.metric} or {option}max:{ranking.metric}")
    return ranking


def chosen(found: Sequence[Checkpoint], selector: str, where: str) -> tuple[list[Checkpoint], list[str]]:
    """The checkpoints that `selector` means, and notes for the user on how they were chosen. `found` is in order."""
    kind, _, argument = selector.partition(":")
    if (kind := kind.lower()) == "round":
        found = [each for each in found if each.round == int(argument)]
    if not (usable := [each for each in found if not problem(each)]):
        of_round = f" of round {argument}" if kind == "round" else ""
        example = f" ({found[-1].path}: {problem(found[-1])})" if found else ""
        raise InputError(f"{where} holds no whole checkpoint{of_round} that labctl can load{example}")
    notes = []
    if unknown := [each for each in found if each.unknown_layout]:
        notes.append(
            f"Skipped {len(unknown)} checkpoint(s) in a layout that labctl cannot load, "
            f"such as {unknown[-1].path}: {unknown[-1].unknown_layout}."
        )
    if kind == "all":
        return usable, notes
    if kind == "best":
        ranking = requested_ranking(argument, usable, where, f"{where}@best:")
        assert ranking.direction
        winner = best(usable, ranking.metric, ranking.direction)
        assert winner
        notes.append(f"{ranking}. The best is {winner.path}, with {winner.metrics[ranking.metric]:g}.")
        return [winner], notes
    if len(experiments := sorted({each.experiment for each in usable})) > 1:
        raise InputError(
            f"{where} holds the experiments {', '.join(experiments)}; name one, as {where}/{experiments[-1]}"
        )
    if len(prefixes := sorted({f"{name_prefix(each)}N" for each in usable})) > 1:
        notes.append(f"{where} holds the series {', '.join(prefixes)}. The latest of them all is {usable[-1].path}.")
    return usable[-1:], notes
