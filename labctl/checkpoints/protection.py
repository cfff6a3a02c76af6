"""Finds the checkpoints that `prune` must keep at any age: those that it cannot fully check, and those in use."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath

from labctl.checkpoints import checkpoint_layout, selectors, trainer_state
from labctl.checkpoints.checkpoint_layout import ADAPTER_CONFIG, TRAINER_STATE, read_json
from labctl.checkpoints.selectors import INFO
from labctl.core.results import Checkpoint
from labctl.files.atomic import real_path

# How deep the search for links goes in the folders around DIR. It reaches project/deploy/current/model.safetensors.
_NEARBY_LEVELS = 3


def not_understood(checkpoints: Sequence[Checkpoint]) -> dict[str, str]:
    """Returns, by path, why labctl cannot be sure that a checkpoint is safe to delete."""
    reasons = {each.path: reason for each in checkpoints if (reason := _why_not_understood(each))}
    for run in _by_folder(checkpoints):
        states = {each.path: trainer_state.read(Path(each.path)) for each in run}
        last = next((path for path in reversed(states) if states[path].training_losses), None)
        for path, state in states.items():
            if last and state.contradicts(states[last]):
                reasons.setdefault(path, f"its logged losses show another training run than that of {Path(last).name}")
    return reasons


def add_referenced(
    kept: Mapping[str, list[str]], checkpoints: Sequence[Checkpoint], folder: Path
) -> dict[str, list[str]]:
    """Returns `kept` plus each checkpoint that the trainer, an adapter or a link refers to, in checkpoint order."""
    top = folder if folder.is_dir() else folder.parent
    reasons = {each.path: list(kept.get(each.path, ())) for each in checkpoints}
    real = {real_path(each.path): each.path for each in checkpoints if not Path(each.path).is_symlink()}
    for each in checkpoints:
        if (parent := Path(each.path).parent) != top and parent.is_symlink():
            reasons[each.path].append(f"it is reached through the link {parent}")

    def owner(path: Path) -> str | None:
        return next((real[each] for each in (path, *path.parents) if each in real), None)

    for target, reason in _trainers_best(checkpoints):
        if (path := owner(target)) and reason not in reasons[path]:
            reasons[path].append(reason)
    # Each is (the checkpoint that holds the reference, the one referred to, the reason).
    references = [(owner(source), owner(target), reason) for source, target, reason in _references(top)]
    # A reference counts only if the checkpoint that holds it is kept. Keeping one can make more references count.
    while pending := [
        (target, reason)
        for holder, target, reason in references
        if target and target != holder and (not holder or reasons[holder]) and reason not in reasons[target]
    ]:
        for path, reason in dict.fromkeys(pending):
            reasons[path].append(reason)
    return {path: path_reasons for path, path_reasons in reasons.items() if path_reasons}


def size_of(path: Path) -> int:
    return sum(each.stat().st_size for each in path.iterdir() if each.is_file() and not each.is_symlink())


def _why_not_understood(checkpoint: Checkpoint) -> str | None:
    if (path := Path(checkpoint.path)).is_symlink():
        return "it is a link"
    if checkpoint.unknown_layout:
        return f"unknown layout ({checkpoint.unknown_layout})"
    if others := checkpoint_layout.unknown_entries(path):
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        return f"it holds files that labctl cannot check: {', '.join(others[:3])}{more}"
    if checkpoint_layout.inspect(path).incomplete:
        return None
    if checkpoint.incomplete:
        return f"it has no {TRAINER_STATE}, but its weights are complete and may be the final model"
    for name in (TRAINER_STATE, INFO):
        if (path / name).exists() and read_json(path / name) is None:
            return f"its {name} cannot be read, so its metrics are unknown"
    return None


def _by_folder(checkpoints: Sequence[Checkpoint]) -> Iterator[list[Checkpoint]]:
    """Each series split by round folder, because each round is a training run with a state of its own."""
    for series in selectors.by_series(checkpoints):
        for folder in dict.fromkeys(Path(each.path).parent for each in series):
            yield [each for each in series if Path(each.path).parent == folder]


def _trainers_best(checkpoints: Sequence[Checkpoint]) -> Iterator[tuple[Path, str]]:
    """Yields the paths of the checkpoints that the trainer recorded as its best, each with a reason.

    A state knows only the best up to its own step, so this uses the last checkpoint's state and the output folder's.
    """
    reason = f"best_model_checkpoint in {TRAINER_STATE}"
    for run in _by_folder(checkpoints):
        folder = Path(run[0].path).parent
        named = (trainer_state.read(Path(each.path)).best_checkpoint for each in reversed(run))
        for best in filter(None, (next(filter(None, named), None), trainer_state.read(folder).best_checkpoint)):
            # The path is the one at training time: the folder may have moved since, even from Windows.
            written = PureWindowsPath(best)
            yield real_path(folder / written.name), reason
            yield real_path(folder.absolute().parent / written.parent.name / written.name), reason
            yield real_path(best), reason


def _references(top: Path) -> Iterator[tuple[Path, Path, str]]:
    """The source, the target and the reason of each link, and of each adapter's reference to its base model."""
    for path in _links_and_adapters(top):
        if path.name == ADAPTER_CONFIG and isinstance(
            base := (read_json(path) or {}).get("base_model_name_or_path"), str
        ):
            # A relative path starts from wherever the training ran, which is usually a folder above the adapter.
            for start in (Path.cwd(), *path.parents) if base else ():
                yield path, real_path(start / base), f"the base model of the adapter {path.parent}"
        if path.is_symlink():
            # The way to the final target may lead through a checkpoint, by a link in it.
            step = path.parent / path.readlink()
            for target in (real_path(path), real_path(step.parent) / step.name):
                if ".." not in target.parts:
                    yield path, target, f"the link {path} points to it"


def _links_and_adapters(top: Path) -> list[Path]:
    """Finds links and adapter configs: all under `top`, near it or the current folder, and directly above it."""
    levels: dict[Path, float] = {real_path(Path.cwd()): _NEARBY_LEVELS}
    # If `top` is reached through a link, it has two sets of folders above it.
    for start in (real_path(top), top.absolute()):
        for height, folder in enumerate(map(real_path, start.parents)):
            levels[folder] = max(levels.get(folder, 1), _NEARBY_LEVELS if height < 2 else 1)
    # Below the root are /proc and every mounted file system.
    levels |= {Path(real_path(top).anchor): 1, real_path(top): math.inf}
    return sorted({path for folder, depth in levels.items() for path in _scan(folder, depth)})


def _scan(folder: Path | str, levels: float) -> Iterator[Path]:
    """Does not follow links, and skips folders that cannot be read."""
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return
    for entry in entries:
        if entry.is_symlink() or entry.name == ADAPTER_CONFIG:
            yield Path(entry.path)
        elif levels > 1 and entry.is_dir():
            yield from _scan(entry.path, levels - 1)
