"""Copies what is on the share to the user's machine, and proves that it arrived."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from labctl.adapters.files import checksum
from labctl.adapters.kube.share import Share
from labctl.adapters.store.runs import MANIFEST
from labctl.core.errors import LabError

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
    raise LabError(f"cannot copy {next(iter(missing))} from the share: it keeps changing")


def _target(store: Path, name: str, digest: str, runs: set[str]) -> Path:
    """A run's files are the lab's to update. Any other, such as a notebook, may have been edited at home."""
    if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
        raise LabError(f"the share lists a file outside itself: {name}")
    target = store / name
    if "".join(f"{part}/" for part in path.parts[:2]) in runs or checksum(target) in (None, digest):
        return target
    return target.with_stem(f"{target.stem}.lab-{digest[:8]}")
