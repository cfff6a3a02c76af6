"""Finds and downloads a model's files, given a Hugging Face id or a path."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from labctl.checkpoints.selectors import INFO
from labctl.core.errors import InputError, LabError
from labctl.files.atomic import digest

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_CONFIG_BYTES = 16 << 20
# The index of a large mixture of experts names hundreds of thousands of tensors.
_INDEX_BYTES = 128 << 20
_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"model(-\d+-of-(?P<count>\d+))?\.safetensors")
# A clone without Git LFS has a pointer of at most this size in place of each shard.
_POINTER_BYTES = 1024
# Older checkpoints of NVIDIA's ModelOpt record their quantization only in this file.
_MODELOPT = "hf_quant_config.json"


@dataclass(frozen=True)
class ModelFiles:
    """A model's files, listed but not necessarily downloaded."""

    name: str
    files: Sequence[str]
    # The hub's commit; None for a path on this machine.
    revision: str | None = None
    # The local folder of the files. If it is set, nothing is downloaded.
    folder: Path | None = None
    # Set if the hub could not be reached. Then `folder` is a cached copy, which may be incomplete.
    failure: LabError | None = None

    @property
    def fingerprint(self) -> str:
        """Changes whenever a file changes, except for a checkpoint's annotations."""
        if self.revision or not self.folder:
            return str(self.revision)
        stamps = ((file, (self.folder / file).stat()) for file in self.files if file != INFO)
        return digest(str(self.folder), *(f"{file} {each.st_size} {each.st_mtime_ns}" for file, each in stamps))

    def fetch(self, patterns: Sequence[str]) -> Path:
        """Downloads the files that match, if they are missing, and returns their folder."""
        if self.folder:
            return self.folder
        import huggingface_hub

        wanted = self._matching(patterns)
        with _plain_hub_errors(self.name):
            paths = [huggingface_hub.hf_hub_download(self.name, file, revision=self.revision) for file in wanted]
        if not paths:
            raise InputError(f"{self.name} has no {patterns[0]}")
        return Path(paths[0].removesuffix(wanted[0]))

    def fetch_weights(self, kinds: Sequence[str]) -> Path:
        """Downloads all shards in the first of `kinds` that the model has. Many repositories hold several formats."""
        wanted = next(filter(None, (self._matching([kind]) for kind in kinds)), [])
        if _INDEX in self.files and any(file.endswith(".safetensors") for file in wanted):
            shards = read_json(self.fetch([_INDEX]) / _INDEX, _INDEX_BYTES).get("weight_map") or {}
            # An index that names none of the files is left over from another form of the model.
            wanted = sorted(set(shards.values())) if set(wanted) & set(shards.values()) else wanted
        if missing := [file for file in wanted or kinds if file not in self.files]:
            raise self.failure or InputError(f"{self.name} has no {missing[0]}")
        return self.fetch(wanted)

    def _matching(self, patterns: Sequence[str]) -> list[str]:
        """`*` would also match inside subfolders, where repositories keep copies in other formats."""
        return [f for f in self.files for p in patterns if f == p or ("/" not in f and fnmatch(f, p))]


def find(name: str) -> ModelFiles:
    """Looks up a folder, a file or a hub repository. If the hub cannot be reached, it uses the latest cached copy."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _files_in(name, path.resolve())
    if path.is_file():
        return ModelFiles(name, [path.name], folder=path.parent.resolve())
    if _is_a_path(name):
        raise InputError(f"there is no file or folder {name}")

    from huggingface_hub import constants, model_info

    cache = _cache_folder(name, constants.HF_HUB_CACHE)
    try:
        with _plain_hub_errors(name):
            info = model_info(name, timeout=30)
    except InputError:
        raise
    except LabError as error:
        if not (snapshots := sorted(cache.glob("snapshots/*"), key=lambda folder: folder.stat().st_mtime)):
            raise
        return replace(_files_in(name, snapshots[-1]), revision=snapshots[-1].name, failure=error)
    return ModelFiles(name, [sibling.rfilename for sibling in info.siblings or []], info.sha)


def local_config(name: str) -> Path | None:
    """A model's config.json or its folder, if it is on this machine or in the hub's cache."""
    if not (path := Path(name).expanduser()).exists():
        from huggingface_hub import constants

        cache = _cache_folder(name, constants.HF_HUB_CACHE)
        with contextlib.suppress(OSError):
            path = cache / "snapshots" / (cache / "refs" / "main").read_text() / "config.json"
    return path if path.exists() else None


def config_of(name: str) -> dict[str, Any]:
    """Returns a model's config.json. It is downloaded only if it is not in the cache."""
    if not (path := local_config(name)):
        if _is_a_path(name):
            raise InputError(f"there is no file or folder {name}")
        from huggingface_hub import hf_hub_download

        with _plain_hub_errors(name):
            path = Path(hf_hub_download(name, "config.json"))
        with contextlib.suppress(LabError), _plain_hub_errors(name):
            hf_hub_download(name, _MODELOPT)
    return config_in(path)


def config_in(path: Path) -> dict[str, Any]:
    """`path` is a config.json, or its folder."""
    config = read_json(path := path / "config.json" if path.is_dir() else path)
    if not config.get("quantization_config") and (modelopt_file := path.with_name(_MODELOPT)).exists():
        config["quantization_config"] = read_json(modelopt_file).get("quantization")
    return config


def stored_bytes(name: str, ask_hub: bool = True) -> int | None:
    """The size of a model's safetensors weights: by the files or their index in its folder, or by the hub's listing."""
    # A config file under another name may describe another model than the weights beside it.
    if (path := local_config(name)) and (path.is_dir() or path.name == "config.json"):
        folder = path if path.is_dir() else path.parent
        sizes = {file.name: file.stat().st_size for file in folder.glob("model*.safetensors") if file.is_file()}
        if size := _size_of_all_shards(sizes):
            return size
        with contextlib.suppress(InputError, AttributeError):
            size = read_json(folder / _INDEX, _INDEX_BYTES).get("metadata", {}).get("total_size")
            if type(size) is int and 0 < size < 2**50:
                return size
    if not (ask_hub and is_only_an_id(name)):
        return None
    from huggingface_hub import model_info

    with contextlib.suppress(LabError), _plain_hub_errors(name):
        files = model_info(name, files_metadata=True, timeout=10).siblings or []
        return _size_of_all_shards({file.rfilename: file.size or 0 for file in files})
    return None


def _size_of_all_shards(sizes: Mapping[str, int]) -> int | None:
    """None if a shard is missing, or if there are several sets of shards and it is not clear which is loaded."""
    shards = {match: size for file, size in sizes.items() if (match := _SHARD.fullmatch(file))}
    counts = {int(match["count"] or 1) for match in shards}
    is_complete = counts == {len(shards)} and min(shards.values()) > _POINTER_BYTES
    return sum(shards.values()) if is_complete else None


def read_json(path: Path, max_bytes: int = _CONFIG_BYTES) -> dict[str, Any]:
    try:
        if path.stat().st_size > max_bytes:
            raise ValueError(f"it is over {max_bytes >> 20} MiB, which is too large for a model's JSON file")
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def is_only_an_id(name: str) -> bool:
    """Whether the name is a hub id and cannot be a path on this machine. An id may end in a GGUF variant."""
    match = re.fullmatch(r"(\w[\w.-]{0,95}(/\w[\w.-]{0,95})?)(:\w[\w.-]{0,95})?", name, re.ASCII)
    return bool(match and not (_is_a_path(match[1]) or Path(match[1]).exists() or Path(name).exists()))


def _is_a_path(name: str) -> bool:
    return name.startswith((".", "/", "~")) or Path(name).suffix.lower() in (".gguf", ".json")


def _cache_folder(name: str, caches: str) -> Path:
    return Path(caches) / f"models--{name.replace('/', '--')}"


def _files_in(name: str, folder: Path) -> ModelFiles:
    files = [*folder.glob("*"), *folder.glob("*/*.gguf")]
    return ModelFiles(name, sorted(str(f.relative_to(folder)) for f in files if f.is_file()), folder=folder)


@contextlib.contextmanager
def _plain_hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise InputError(f"{name!r} is neither a local path nor a hub id such as Qwen/Qwen3-8B") from None
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        if isinstance(cause, errors.GatedRepoError):
            raise InputError(
                f"{name} is gated: accept its terms at https://huggingface.co/{name}, then set HF_TOKEN"
            ) from error
        if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            raise InputError(
                f"{name} is not a local folder, and the hub has no such model that you can read; "
                "check the name, and set HF_TOKEN if it is private or gated"
            ) from error
        reason = str(cause or error).partition("\n")[0]
        raise LabError(f"cannot fetch {name} from the hub: {reason}") from error
