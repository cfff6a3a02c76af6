"""Finds the checkpoints that `prune` must keep whatever their age: those not fully understood, and those in use."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath

from labctl.checkpoints import checkpoint_layout, selectors, trainer_state
from labctl.checkpoints.checkpoint_layout import ADAPTER_CONFIG, TRAINER_STATE, read_json
from labctl.checkpoints.selectors import INFO
from labctl.core.results import Checkpoint

# How deep the search for links goes in the folders around DIR. It reaches project/deploy/current/model.safetensors.
_NEARBY_LEVELS = 3


def not_understood(found: Sequence[Checkpoint]) -> dict[str, str]:
    """The reason for each, by path."""
    reasons = {each.path: reason for each in found if (reason := _doubt(each))}
    for run in _by_folder(found):
        states = {each.path: trainer_state.read(Path(each.path)) for each in run}
        last = next((path for path in reversed(states) if states[path].training_losses), None)
        for path, state in states.items():
            if last and state.contradicts(states[last]):
                reasons.setdefault(path, f"its logged losses show another training run than {Path(last).name}")
    return reasons


def add_referenced(kept: Mapping[str, list[str]], found: Sequence[Checkpoint], folder: Path) -> dict[str, list[str]]:
    """`kept` in the order of `found`, with each checkpoint that the trainer, an adapter or a link refers to."""
    top = folder if folder.is_dir() else folder.parent
    reasons = {each.path: list(kept.get(each.path, ())) for each in found}
    real = {_real(each.path): each.path for each in found if not Path(each.path).is_symlink()}
    for each in found:
        if (parent := Path(each.path).parent) != top and parent.is_symlink():
            reasons[each.path].append(f"it is reached through the link {parent}")

    def owner(path: Path) -> str | None:
        return next((real[each] for each in (path, *path.parents) if each in real), None)

    for target, reason in _trainers_best(found):
        if (path := owner(target)) and reason not in reasons[path]:
            reasons[path].append(reason)
    # Each is (the checkpoint that holds the reference, the one referred to, the reason).
    references = [(owner(source), owner(target), reason) for source, target, reason in _references(found, top)]
    # A reference counts only if its holder stays, and each one that counts can make another holder stay.
    while due := [
        (target, reason)
        for holder, target, reason in references
        if target and target != holder and (not holder or reasons[holder]) and reason not in reasons[target]
    ]:
        for path, reason in dict.fromkeys(due):
            reasons[path].append(reason)
    return {path: own for path, own in reasons.items() if own}


def size_of(path: Path) -> int:
    return sum(each.stat().st_size for each in path.iterdir() if each.is_file() and not each.is_symlink())


def _doubt(checkpoint: Checkpoint) -> str | None:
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


def _by_folder(found: Sequence[Checkpoint]) -> Iterator[list[Checkpoint]]:
    """Each series split by round folder, because each round is a training run with a state of its own."""
    for series in selectors.by_series(found):
        for folder in dict.fromkeys(Path(each.path).parent for each in series):
            yield [each for each in series if Path(each.path).parent == folder]


def _trainers_best(found: Sequence[Checkpoint]) -> Iterator[tuple[Path, str]]:
    """A state names only the best up to its own step, so the last one counts, and that of the output folder."""
    reason = f"best_model_checkpoint in {TRAINER_STATE}"
    for run in _by_folder(found):
        folder = Path(run[0].path).parent
        named = (trainer_state.read(Path(each.path)).best_checkpoint for each in reversed(run))
        for best in filter(None, (next(filter(None, named), None), trainer_state.read(folder).best_checkpoint)):
            # The path is the one at training time: the folder may have moved since, even from Windows.
            written = PureWindowsPath(best)
            yield _real(folder / written.name), reason
            yield _real(folder.absolute().parent / written.parent.name / written.name), reason
            yield _real(best), reason


def _references(found: Sequence[Checkpoint], top: Path) -> Iterator[tuple[Path, Path, str]]:
    """The source, the target and the reason of each link, and of each adapter's reference to its base model."""
    for path in _links_and_adapters(top):
        if path.name == ADAPTER_CONFIG and isinstance(
            base := (read_json(path) or {}).get("base_model_name_or_path"), str
        ):
            # A relative path starts from wherever the training ran, which is usually a folder above the adapter.
            for start in (Path.cwd(), *path.parents) if base else ():
                yield path, _real(start / base), f"the base model of the adapter {path.parent}"
        if path.is_symlink():
            # The way to the final target may lead through a checkpoint, by a link in it.
            step = path.parent / path.readlink()
            for target in (_real(path), _real(step.parent) / step.name):
                if ".." not in target.parts:
                    yield path, target, f"the link {path} points to it"


def _links_and_adapters(top: Path) -> list[Path]:
    """All under `top`, those near it or near the current folder, and those directly in any folder above it."""
    levels: dict[Path, float] = {_real(Path.cwd()): _NEARBY_LEVELS}
    # If `top` is reached through a link, it has two sets of folders above it.
    for start in (_real(top), top.absolute()):
        for height, folder in enumerate(map(_real, start.parents)):
            levels[folder] = max(levels.get(folder, 1), _NEARBY_LEVELS if height < 2 else 1)
    # Below the root are /proc and every mounted file system.
    levels |= {Path(_real(top).anchor): 1, _real(top): math.inf}
    return sorted({path for folder, depth in levels.items() for path in _scan(folder, depth)})


def _scan(folder: Path | str, levels: float) -> Iterator[Path]:
    """It follows no link, and skips a folder that cannot be read."""
    try:
        entries = list(os.scandir(folder))
    except OSError:
        return
    for entry in entries:
        if entry.is_symlink() or entry.name == ADAPTER_CONFIG:
            yield Path(entry.path)
        elif levels > 1 and entry.is_dir():
            yield from _scan(entry.path, levels - 1)


def _real(path: Path | str) -> Path:
    """Unlike `Path.resolve`, it accepts a loop of links."""
    return Path(os.path.realpath(path))
