"""Downloads files from the share to the user's machine, and verifies their checksums."""

import itertools
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from labctl.core.errors import LabError
from labctl.files import outputs
from labctl.files.atomic import checksum
from labctl.kube.share import ShareClient
from labctl.store.run_folders import MANIFEST

_ATTEMPTS = 3


def download_files(share: ShareClient, store: Path, paths: Sequence[str] = (".",)) -> int:
    """Returns the number of files under `paths`. A file that changes during the download is downloaded again."""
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
            if _belongs_to_a_run(name, runs):
                outputs.store_checksum(target, checksum(target))
    raise LabError(f"cannot download {next(iter(missing))} from the share: it keeps changing; stop what writes to it")


def _target(store: Path, name: str, digest: str, runs: set[str]) -> Path:
    """Where to save a file. A local file that may have been edited is kept, and the download gets another name."""
    if (path := PurePosixPath(name)).is_absolute() or ".." in path.parts:
        raise LabError(f"the share lists a file outside itself: {name}")
    target = store / name
    if (local := checksum(target)) in (None, digest):
        return target
    if _belongs_to_a_run(name, runs):
        copied = outputs.stored_checksum(target)
        # A copy by an older labctl or another user left no record. The measurements must still be updated.
        if local == copied or (copied is None and (path.name == MANIFEST or path.suffix == ".parquet")):
            return target
    stem = f"{target.stem}.lab-{digest[:8]}"
    stems = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(each for each in map(target.with_stem, stems) if checksum(each) in (None, digest))


def _belongs_to_a_run(name: str, runs: set[str]) -> bool:
    return "".join(f"{part}/" for part in PurePosixPath(name).parts[:2]) in runs
