"""Copies what is on the share to the user's machine, and proves that it arrived."""

import itertools
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from labctl.core.errors import LabError
from labctl.files import outputs
from labctl.files.atomic import checksum
from labctl.kube.share import Share
from labctl.store.run_folders import MANIFEST

_ATTEMPTS = 3


def copy_home(share: Share, store: Path, paths: Sequence[str] = (".",)) -> int:
    """Returns how many files the share has there. A file that changes meanwhile is copied again."""
    for _ in range(_ATTEMPTS + 1):
        remote = share.checksums(paths)
        runs = {name.removesuffix(MANIFEST) for name in remote if name.endswith(f"/{MANIFEST}")}
        targets = {name: _target(store, name, digest, runs) for name, digest in remote.items()}
        missing = {name: target for name, target in targets.items() if checksum(target) != remote[name]}
        if not missing:
            return len(remote)
        # A manifest comes last, so that it never lists a point whose records are not there yet.
        share.get(dict(sorted(missing.items(), key=lambda item: item[0].endswith(MANIFEST))))
        for name, target in missing.items():
            if _is_of_a_run(name, runs):
                outputs.remember(target, checksum(target))
    raise LabError(f"cannot copy {next(iter(missing))} from the share: it keeps changing")


def _target(store: Path, name: str, digest: str, runs: set[str]) -> Path:
    """A file that may have been edited at home is kept, and the share's version goes beside it."""
    if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
        raise LabError(f"the share lists a file outside itself: {name}")
    target = store / name
    if (found := checksum(target)) in (None, digest):
        return target
    if _is_of_a_run(name, runs):
        copied = outputs.remembered(target)
        # A copy by an older labctl or another user left no record. The measurements must still be updated.
        if found == copied or (copied is None and (path.name == MANIFEST or path.suffix == ".parquet")):
            return target
    stem = f"{target.stem}.lab-{digest[:8]}"
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(each for each in map(target.with_stem, stems) if checksum(each) in (None, digest))


def _is_of_a_run(name: str, runs: set[str]) -> bool:
    return "".join(f"{part}/" for part in PurePosixPath(name).parts[:2]) in runs
