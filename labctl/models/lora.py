"""A base model together with its LoRA adapter, whichever of the two the user named."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from labctl.checkpoints.checkpoint_layout import ADAPTER_CONFIG
from labctl.core.errors import InputError
from labctl.files.atomic import digest
from labctl.models import hub
from labctl.models.hub import TOKENIZER_FILES

_SMALL_FILES = ("*.json", "*.model", "*.txt", "*.jinja", "*.tiktoken", "*.py")
_WEIGHTS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


class ModelFolders(msgspec.Struct):
    """The local folders of a model's files."""

    base_name: str
    base: str
    adapter: str | None
    tokenizer: str
    revision: str | None
    fingerprint: str


@dataclass(frozen=True)
class ModelWithAdapter:
    base: hub.ModelFiles
    adapter: hub.ModelFiles | None

    @property
    def fingerprint(self) -> str:
        return digest(self.base.fingerprint, self.adapter.fingerprint) if self.adapter else self.base.fingerprint

    def folders(self, other_tokenizer: Path | None = None) -> ModelFolders:
        """Downloads everything except the weights. It prefers the adapter's tokenizer, which may have added tokens."""
        if "config.json" not in self.base.files:
            raise InputError(
                f"{self.base.name} has no config.json; a GGUF model runs only on llama.cpp, with --gpu local"
            )
        if self.adapter and ADAPTER_CONFIG not in self.adapter.files:
            raise InputError(f"{self.adapter.name} has no {ADAPTER_CONFIG}; a GGUF adapter runs only on llama.cpp")
        base, adapter = self.base.fetch(_SMALL_FILES), self.adapter and self.adapter.fetch(_SMALL_FILES)
        default_tokenizer = adapter if adapter and (adapter / TOKENIZER_FILES[1]).exists() else base
        return ModelFolders(
            self.base.name,
            str(base),
            str(adapter) if adapter else None,
            str(other_tokenizer or default_tokenizer),
            self.base.revision,
            self.fingerprint,
        )

    def fetch_weights(self) -> None:
        self.base.fetch_weights(_WEIGHTS)
        if self.adapter:
            self.adapter.fetch_weights(_ADAPTER_WEIGHTS)


def is_adapter(source: hub.ModelFiles) -> bool:
    """A merged model may keep the config of the adapter that went into it."""
    has_model_weights = any(file.startswith(("model", "pytorch_model")) for file in source.files)
    return ADAPTER_CONFIG in source.files and not has_model_weights


def resolve(model: str, adapter: str | None, find: Callable[[str], hub.ModelFiles] = hub.find) -> ModelWithAdapter:
    if not is_adapter(source := find(model)):
        return ModelWithAdapter(source, find(adapter) if adapter else None)
    if adapter:
        raise InputError(f"{model} is an adapter itself; pass its base model as --model")
    try:
        return ModelWithAdapter(find(base_of(source)), source)
    except InputError as error:
        raise InputError(f"the base of {model}: {error}; or pass it as --model, with --adapter {model}") from error


def base_of(adapter: hub.ModelFiles) -> str:
    base = str(config_of(adapter.fetch([ADAPTER_CONFIG])).get("base_model_name_or_path") or "")
    # An adapter from the hub must not be able to point at this machine's files.
    if not base or (adapter.revision and not hub.is_only_an_id(base)):
        raise InputError(f"its {ADAPTER_CONFIG} names no model on the hub")
    return base


def config_of(folder: Path) -> Mapping[str, Any]:
    return hub.read_json(folder / ADAPTER_CONFIG)
