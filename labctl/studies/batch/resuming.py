"""Decides whether stored answers may be used again.

The answers of an engine that labctl starts are stored under a fingerprint of the weights, so they are always safe to
reuse. The model behind a URL can change unseen. Each batch to a URL therefore gets a random tag, which keeps its
answers apart. A marker file holds that tag until the batch is finished, and the same request goes on with it.
"""

import contextlib
import hashlib
import json
import secrets
from pathlib import Path

from labctl.core.errors import LabError
from labctl.files.atomic import checksum, write
from labctl.store import run_folders
from labctl.studies.batch import Batch, answer_store, answering, request_file


class Resumption:
    def __init__(self, spec: Batch) -> None:
        self._spec, self._folder = spec, run_folders.root(spec.results) / "answers" / "unfinished"
        self._marker: Path | None = None

    def begin(self) -> Batch:
        """The spec to run: that of the unfinished batch of the same request, or else of a new batch."""
        spec = self._spec
        if not spec.url:
            return spec
        request = _request_digest(spec)
        try:
            self._marker = min(self._folder.glob(f"{request}.*"), default=None)
            if not self._marker:
                tag = "untagged" if _is_unfinished_without_marker(spec) else secrets.token_hex(6)
                self._marker = self._folder / f"{request}.{tag}"
                write(self._marker, "")
        except OSError as error:
            raise LabError(f"cannot keep the answers in {self._folder.parent}: {error.strerror}") from error
        tag = self._marker.suffix[1:]
        return spec if tag == "untagged" else spec.changed(tag=[*spec.tag, f"batch-{tag}"])

    def finish(self) -> None:
        """Call it once the output is written and no row is left to try again."""
        if self._marker:
            self._marker.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # Other batches may be unfinished.
                self._folder.rmdir()


def _request_digest(spec: Batch) -> str:
    """Headers may hold passwords, so the hash is a slow one and is salted with the prompts."""
    assert spec.prompts
    request = [sorted(spec.model), answering.request_settings(spec), spec.header, spec.secret_variables()]
    encoded, salt = json.dumps(request, sort_keys=True).encode(), str(checksum(spec.prompts)).encode()
    return hashlib.scrypt(encoded, salt=salt, n=2**14, r=8, p=1, dklen=8).hex()


def _is_unfinished_without_marker(spec: Batch) -> bool:
    """Whether labctl 0.2 left this batch unfinished. It kept no marker, and no record of the headers."""
    assert spec.prompts
    folders = [answering.folder_of(spec, model, fingerprint="") for model in spec.model]
    if spec.header or spec.secret_variables() or not any(folder.exists() for folder in folders):
        return False
    for folder in folders:
        with answer_store.Answers(folder, request_file.count(spec.prompts)) as kept:
            replies = (kept[row] for row, _ in request_file.unanswered(spec.prompts, kept.answered, 0, 1))
            if any(not (reply and reply.withheld) for reply in replies):
                return True
    return False
