"""Finds the GGUF file for a model: the one named, one in a repository, or one converted from safetensors."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labctl.core.errors import InputError
from labctl.files.atomic import digest
from labctl.models import hub
from labctl.models.hub import TOKENIZER_FILES
from labctl.system.programs import cache_folder

WHAT_TO_PASS = (
    "pass a GGUF file, a GGUF repository (such as Qwen/Qwen3-0.6B-GGUF:Q8_0), or serve the model "
    "yourself and pass --url"
)
# Increase it when the converter's output changes, so that older conversions are not used.
_CONVERTER_VERSION = 1
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)


@dataclass(frozen=True)
class Weights:
    """A model that llama.cpp can serve. `find` downloads only small files, and `gguf` downloads the weights."""

    source: hub.ModelFiles
    # The files of a model that is already GGUF. Empty if it must be converted.
    parts: Sequence[str] = ()
    # The folder of a model that must be converted, with its config and tokenizer.
    folder: Path | None = None
    context_tokens: int | None = None

    def gguf(self, quantization: str, say: Callable[[str], None]) -> Path:
        """The file to load. `quantization` applies only if the model must be converted."""
        if self.parts:
            return self.source.fetch(self.parts) / self.parts[0]
        import filelock

        folder = self.source.fetch_weights(["model*.safetensors"])
        identity = repr((_CONVERTER_VERSION, self.source.fingerprint))
        label = re.sub(r"[^\w.-]+", "-", Path(self.source.name).name)[:80]
        target = cache_folder() / "models" / f"{label}-{digest(identity)}-{quantization}.gguf"
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{target}.lock"):
            if not target.exists():
                from labctl.engines.llamacpp.gguf_conversion import convert

                say(f"Converting {self.source.name} to GGUF ({quantization}), once, into {target}")
                convert(folder, target, quantization)
        return target


def find(model: str, source: hub.ModelFiles | None = None) -> Weights:
    source = source or hub.find(model)
    name, variant = source.name, model.removeprefix(source.name).removeprefix(":")
    ggufs = [file for file in source.files if file.lower().endswith(".gguf") and "mmproj" not in file.lower()]
    convertible = "config.json" in source.files and any(re.fullmatch(r"model.*\.safetensors", f) for f in source.files)
    if ggufs and (variant or not convertible):
        return Weights(source, _files_of_variant(name, ggufs, variant))
    if variant or not convertible:
        raise InputError(f"{model} has no GGUF file, nor a config.json with safetensors; {WHAT_TO_PASS}")
    folder = source.fetch(["config.json", *TOKENIZER_FILES])
    config = read_config(folder)
    if reason := _why_not_convertible(config, folder):
        raise InputError(
            f"{model} {reason}, which labctl cannot convert for llama.cpp; try --engine triton, {WHAT_TO_PASS}"
        )
    return Weights(source, folder=folder, context_tokens=config.get("max_position_embeddings"))


def read_config(folder: Path) -> dict[str, Any]:
    """The config with its rotary settings under `rope`. Versions of transformers write them in different places."""
    config = hub.config_in(folder)
    rope = {"rope_theta": config.get("rope_theta", 10_000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    return config | {"rope": {"rope_type": rope.get("type", "default")} | rope}


def _why_not_convertible(config: dict[str, Any], folder: Path) -> str | None:
    if config.get("model_type") != "llama":
        return f"has the architecture {config.get('model_type')} and not llama"
    if config.get("quantization_config"):
        return "is already quantised"
    if config["rope"]["rope_type"] not in ("default", "linear", "llama3"):
        return f"has {config['rope']['rope_type']} rotary scaling"
    return None if (folder / "tokenizer.json").exists() else "has no tokenizer.json"


def _files_of_variant(name: str, ggufs: Sequence[str], variant: str) -> list[str]:
    models: dict[str, list[str]] = {}
    for file in sorted(ggufs):
        models.setdefault(_SHARD.sub("", file)[: -len(".gguf")], []).append(file)
    wanted = re.compile(rf"(^|[-./]){re.escape(variant.lower().removesuffix('.gguf'))}$")
    matches = [stem for stem in models if not variant or wanted.search(stem.lower())]
    if len(matches) != 1:
        choices = ", ".join(f"{name}:{stem}" for stem in matches or models)
        problem = f"{len(matches)} GGUF models" if matches else "no such GGUF model"
        raise InputError(f"{name} has {problem}; pass one of {choices}")
    return models[matches[0]]
