"""An engine as values of the vLLM stack: for the lab's own release, and for the user's."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labctl.cluster import workflow
from labctl.core.errors import InputError
from labctl.engines.vllm import vllm_settings
from labctl.kube.labels import GPU_RESOURCE
from labctl.lab.cluster import render
from labctl.lab.config import Lab
from labctl.models import hub, lora
from labctl.models.architecture import language_model
from labctl.spec.target import EngineOptions
from labctl.system import templates

_APART = ("tensor_parallel_size", "enable_prefix_caching", "replicas", "adapter")
_NOT_IN_VLLM = (
    "modules_to_save", "trainable_token_indices", "use_dora", "bias", "lora_bias", "alora_invocation_tokens",
    "layer_replication", "use_qalora", "use_bdlora",
)  # fmt: skip
# Other ways to begin an adapter, such as PiSSA, change the base model's weights too.
_PLAIN_BEGINNINGS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "lora_ga")
# What vLLM takes as --max-lora-rank.
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# The smallest usual nodes have 4 vCPUs for each GPU, and the node's own pods take part of one.
_MOST_CORES_PER_GPU = 3


def resources(
    spec: EngineOptions, gpus_each: int, folder: Path, settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Requests only, with no limit: they must fit the smallest node of each GPU, and never throttle."""
    # Weights pass through memory a shard at a time.
    weights_bytes = sum(file.stat().st_size for file in folder.iterdir() if file.is_file())
    memory_gib = math.ceil(min(4 + weights_bytes / 2**31, 10 * gpus_each))
    cores = (
        1 + gpus_each if spec.engine == "triton" else vllm_settings.processes(settings or vllm_settings.parse(spec.set))
    )
    found = {"cpu": str(min(cores, _MOST_CORES_PER_GPU * gpus_each)), "memory": f"{memory_gib}Gi"} | spec.resources
    return {"cpu": found["cpu"], "memory": found["memory"], GPU_RESOURCE: gpus_each}


def vllm_values(spec: EngineOptions, settings: dict[str, Any]) -> dict[str, Any]:
    rest = {name: value for name, value in settings.items() if name not in _APART}
    trust = {"trust_remote_code": True} if spec.trusts_remote_code else {}
    arguments = vllm_settings.arguments({"served_model_name": spec.model[0]} | rest | trust)
    return {
        "replicas": spec.replicas,
        "tensor_parallel_size": settings["tensor_parallel_size"],
        "prefix_caching": settings["enable_prefix_caching"],
        # Kubernetes would expand $(NAME), and reads $$ as $.
        "arguments": [argument.replace("$", "$$") for argument in arguments],
    }


def for_adapter(spec: EngineOptions, folders: lora.Folders) -> dict[str, Any]:
    """The adapter gets the model's name, so that no request can reach the bare base by mistake."""
    tokenizer = {"tokenizer": folders.tokenizer} if folders.tokenizer != folders.base else {}
    if not folders.adapter:
        return tokenizer
    config = lora.config_of(Path(folders.adapter))
    rank = max([config.get("r") or 8, *(config.get("rank_pattern") or {}).values()])
    features = [name for name in _NOT_IN_VLLM if config.get(name) not in (None, False, [], "none")]
    features += [f"a rank over {_RANKS[-1]}"] * (rank > _RANKS[-1]) + ["new tokens"] * _has_new_tokens(folders)
    if (beginning := str(config.get("init_lora_weights", True)).lower()) not in _PLAIN_BEGINNINGS:
        features.append(f"init_lora_weights {beginning}")
    if features:
        raise InputError(
            f"vLLM cannot load an adapter with {features[0]}; merge it into its base, or pass --engine triton"
        )
    module = {"name": spec.model[0], "path": folders.adapter}
    fitting = next(each for each in _RANKS if each >= rank)
    return tokenizer | {
        "served_model_name": "labctl-base",
        "enable_lora": True,
        "max_lora_rank": fitting,
        "lora_modules": [module],
    }


def _has_new_tokens(folders: lora.Folders) -> bool:
    """vLLM passes over the embeddings that are saved with an adapter, and says nothing."""
    config, tokenizer = hub.config_in(Path(folders.base)), Path(folders.tokenizer, "tokenizer.json")
    added = json.loads(tokenizer.read_bytes()).get("added_tokens", []) if tokenizer.exists() else []
    return any(each["id"] >= language_model(config).get("vocab_size", math.inf) for each in added)


def to_serve(
    lab: Lab, spec: EngineOptions, folders: lora.Folders, settings: dict[str, Any], replicas: int
) -> str | None:
    """A values file that needs nothing of the lab. `spec` is of one model on one GPU."""
    if spec.engine == "triton":
        return None
    own = {name: value for name, value in settings.items() if name not in _APART[2:]}
    engine = vllm_values(spec, own | for_adapter(spec, folders)) | {"replicas": replicas}
    engine["resources"] = resources(spec, workflow.gpus_of_an_engine(spec, own), Path(folders.base), own)
    model = folders.base_name if folders.revision else folders.base
    known = {"model": model, "name": workflow.model_slug(spec.model[0]) or "model", "revision": folders.revision}
    (values,) = render(lab, "kubernetes/6-vllm/serving", engine=engine, placement=lab.placement(spec.site), **known)
    lines = [
        "# For the chart vllm-stack of the vLLM production stack: the engine as it was measured.",
        "# --max-model-len is that of the longest request measured; raise it if yours are longer.",
        *["# Paths under /work are on the lab's share: mount those folders there."]
        * bool(folders.adapter or not folders.revision),
    ]
    return "\n".join([*lines, templates.dump(values)])
