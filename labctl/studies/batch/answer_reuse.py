"""Decides which stored answers a batch may reuse.

The answers of an engine that labctl starts are stored under a fingerprint of the weights, so they are always safe to
reuse. The model behind a URL can change without notice. Each batch to a URL therefore gets a random tag, which keeps
its answers apart. A marker file holds that tag until the batch is finished, so that the same command can resume it.
"""

import contextlib
import hashlib
import json
import secrets
from pathlib import Path

from labctl.core.errors import LabError, explaining_os_errors
from labctl.files.atomic import checksum, digest, write
from labctl.store import run_folders
from labctl.studies.batch import Batch, request_file
from labctl.studies.batch.answer_store import StoredAnswers

# The options that an answer depends on, besides the prompts and the model.
_TARGET_OPTIONS = ("url", "gpu", "engine", "adapter", "tokenizer", "set", "endpoint", "body", "tag")
_ANSWER_OPTIONS = (*_TARGET_OPTIONS, "system", "max_tokens", *request_file.SAMPLING)
# Marks a batch that version 0.2 began, which had no random tag.
_UNTAGGED = "untagged"


def answer_folder(spec: Batch, model: str, fingerprint: str) -> Path:
    """Its name is a digest of the prompts, the model and the options, so it never holds answers to anything else."""
    assert spec.prompts
    identity = [checksum(spec.prompts), model, fingerprint, _answer_options(spec)]
    return run_folders.root(spec.results) / "answers" / digest(json.dumps(identity, sort_keys=True))


def resume_or_begin(spec: Batch) -> tuple[Batch, Path | None]:
    """Returns the spec to run and its marker file. If the same batch is unfinished, the spec gets that batch's tag."""
    if not spec.url:
        return spec, None
    folder, request = run_folders.root(spec.results) / "answers" / "unfinished", _request_digest(spec)
    with explaining_os_errors(f"cannot save the answers in {folder.parent}", "choose another --results", LabError):
        marker = min(folder.glob(f"{request}.*"), default=None)
        if not marker:
            tag = _UNTAGGED if _is_unfinished_without_marker(spec) else secrets.token_hex(6)
            marker = folder / f"{request}.{tag}"
            write(marker, "")
    tag = marker.suffix[1:]
    return spec if tag == _UNTAGGED else spec.changed(tag=[*spec.tag, f"batch-{tag}"]), marker


def mark_finished(marker: Path) -> None:
    marker.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Other batches may be unfinished.
        marker.parent.rmdir()


def _answer_options(spec: Batch) -> dict[str, object]:
    fields = spec.as_file()
    return {name: fields[name] for name in _ANSWER_OPTIONS}


def _request_digest(spec: Batch) -> str:
    """Headers may hold passwords, so this uses a slow hash that is salted with the prompts."""
    assert spec.prompts
    request = [sorted(spec.model), _answer_options(spec), spec.header, spec.secret_variables()]
    encoded, salt = json.dumps(request, sort_keys=True).encode(), str(checksum(spec.prompts)).encode()
    return hashlib.scrypt(encoded, salt=salt, n=2**14, r=8, p=1, dklen=8).hex()


def _is_unfinished_without_marker(spec: Batch) -> bool:
    """Whether labctl 0.2 left this batch unfinished. It kept no marker, and no record of the headers."""
    assert spec.prompts
    folders = [answer_folder(spec, model, fingerprint="") for model in spec.model]
    if spec.header or spec.secret_variables() or not any(folder.exists() for folder in folders):
        return False
    for folder in folders:
        with StoredAnswers(folder, request_file.count_rows(spec.prompts)) as stored:
            replies = (stored[row] for row, _ in request_file.unanswered_rows(spec.prompts, stored.answered))
            if any(not (reply and reply.withheld) for reply in replies):
                return True
    return False
