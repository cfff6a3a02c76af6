"""Tells from a checkpoint's files whether it is complete, half-written, or in a layout that labctl does not know.

The known layout is what `save_pretrained` and the Trainer of transformers write, for a model or a PEFT adapter.
`prune --incomplete` deletes what is called incomplete here, so that needs proof. Any doubt makes it unknown.
"""

import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labctl.checkpoints.selectors import INFO

TRAINER_STATE = "trainer_state.json"
ADAPTER_CONFIG = "adapter_config.json"
_CONFIGS = ("config.json", ADAPTER_CONFIG)
_WEIGHTS = re.compile(r"(adapter_model|pytorch_model|model|consolidated)(-\d{5}-of-\d{5})?\.(safetensors|bin)")
# Engines load these too, such as model.fp16.safetensors, but `prune` leaves them alone.
_OTHER_WEIGHTS = re.compile(r"(adapter_model|pytorch_model|model|consolidated)[.-].*\.(safetensors|bin)")
_SHARD = re.compile(r"(.+-)\d{5}(-of-(\d{5})\..+)")
_TEMPORARY = re.compile(r"\.(tmp|incomplete|part)$")
# These may be written before the weights. The training state is written after them.
_MODEL_FILES = re.compile(
    r"((adapter|generation|tokenizer|processor|(video_)?preprocessor)_)?config\.json|.+\.(safetensors|bin)\.index\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|normalizer)\.json|(vocab|merges)\.txt|.+\.tiktoken"
    r"|(tokenizer|spiece|sentencepiece\.bpe|spm)\.model|chat_template\.(jinja|json)|README\.md|\.DS_Store"
    rf"|(configuration|modeling|tokenization|processing|image_processing)_\w+\.py|{re.escape(INFO)}"
)
_TRAINING_FILES = re.compile(
    r"trainer_state\.json|training_args\.bin|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
    r"|optimizer\.bin|pytorch_model_fsdp\.bin"  # The Trainer adds these under FSDP with a full state dict.
)
# The safetensors format allows no larger header.
_MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class LayoutCheck:
    """At most one reason is set. With neither, the model can be loaded."""

    incomplete: str | None = None
    unknown: str | None = None


def inspect(folder: Path) -> LayoutCheck:
    names = {each.name for each in folder.iterdir()}
    weights = sorted(filter(_WEIGHTS.fullmatch, names)) or sorted(filter(_OTHER_WEIGHTS.fullmatch, names))
    if not weights and (exports := [folder / name for name in names if name.endswith(".gguf")]):
        readable = all(each.is_file() and each.stat().st_size for each in exports)
        return LayoutCheck() if readable else LayoutCheck(unknown="a GGUF file in it is empty")
    if not weights:
        if others := sorted(name for name in names if not _MODEL_FILES.fullmatch(name) and not _is_partial(name)):
            return LayoutCheck(unknown=f"it has {others[0]} but no weights that labctl can load")
        return LayoutCheck(incomplete="it has no weights")
    if all(read_json(folder / name) is None for name in _CONFIGS):
        return LayoutCheck(unknown="it has weights but no readable config.json")
    layout = _inspect_weights(folder, weights, names)
    if layout.incomplete and (others := unknown_entries(folder)):
        return LayoutCheck(unknown=f"{layout.incomplete}, but {others[0]} may hold the weights")
    return layout


def unknown_entries(folder: Path) -> list[str]:
    """The files and folders that are not part of the known layout. Links hold no data, so they are not listed."""
    patterns = (_WEIGHTS, _MODEL_FILES, _TRAINING_FILES)
    return sorted(
        each.name
        for each in folder.iterdir()
        if not each.is_symlink()
        and (each.is_dir() or not (_is_partial(each.name) or any(known.fullmatch(each.name) for known in patterns)))
    )


def read_json(path: Path) -> dict[str, Any] | None:
    """Returns None if the file is missing, damaged or not a JSON object."""
    try:
        return content if isinstance(content := json.loads(path.read_bytes()), dict) else None
    except (OSError, ValueError, RecursionError):
        return None


def _is_partial(name: str) -> bool:
    """Whether it is a weights file under a temporary name."""
    return bool(_TEMPORARY.search(name) and _WEIGHTS.fullmatch(_TEMPORARY.sub("", name)))


def _inspect_weights(folder: Path, weights: list[str], names: set[str]) -> LayoutCheck:
    """A folder may hold the weights twice, as .bin and as .safetensors. It is incomplete only if every copy is."""
    copies: dict[str, list[str]] = {}
    for name in weights:
        copies.setdefault(re.sub(r"-\d{5}-of", "", name), []).append(name)
    layouts = [_inspect_copy(folder, files, names) for files in copies.values()]
    problem = next((each.unknown or each.incomplete for each in layouts if each != LayoutCheck()), None)
    problem = problem or next((f"{name} is being written" for name in sorted(names) if _is_partial(name)), None)
    return layouts[0] if all(each.incomplete for each in layouts) else LayoutCheck(unknown=problem)


def _inspect_copy(folder: Path, files: list[str], names: set[str]) -> LayoutCheck:
    if shard := _SHARD.fullmatch(files[0]):
        count = int(shard[3])
        # Most tools number shards from 1, and some from 0.
        first = 0 if f"{shard[1]}00000{shard[2]}" in names else 1
        if any(f"{shard[1]}{number:05}{shard[2]}" not in names for number in range(first, first + count)):
            return LayoutCheck(incomplete="a shard of its weights is missing")
    if (index := folder / (re.sub(r"-\d{5}-of-\d{5}", "", files[0]) + ".index.json")).name in names:
        shards = (read_json(index) or {}).get("weight_map")
        if not isinstance(shards, dict) or not set(map(str, shards.values())) <= names:
            return LayoutCheck(unknown=f"{index.name} does not match its weights")
    for name in files:
        try:
            if _is_truncated(folder / name):
                return LayoutCheck(incomplete=f"{name} is truncated")
        except OSError as error:
            return LayoutCheck(unknown=f"{name} cannot be read: {error.strerror}")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return LayoutCheck(unknown=f"{name} is in a format that labctl does not know")
    return LayoutCheck()


def _is_truncated(path: Path) -> bool:
    """Raises an error for another format, such as a Git LFS pointer or an old pickle of torch.

    The safetensors library cannot tell these apart: it has one error for a short file and for an unknown data type.
    """
    size = path.stat().st_size
    with path.open("rb") as file:
        if len(start := file.read(8)) < 8:
            return True
        if path.suffix == ".bin":  # What torch saves is a zip file, whose directory comes last.
            if not start.startswith(b"PK"):
                raise ValueError("not a zip file")
            return not zipfile.is_zipfile(file)
        if (header_bytes := int.from_bytes(start, "little")) > _MAX_HEADER_BYTES:
            raise ValueError("not a safetensors file")
        if size < 8 + header_bytes:
            return True
        header = json.loads(file.read(header_bytes))
    data_bytes: int = max(tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__")
    return size < 8 + header_bytes + data_bytes
