"""Values for the Helm chart of the vLLM production stack: for the lab's own release, and for the user's."""

import json
import math
from pathlib import Path
from typing import Any

from labctl.core.errors import InputError, LabError
from labctl.core.notation import model_slug
from labctl.engines.engine import ManagedEngine, Settings
from labctl.engines.release import Release, escaped, pod_resources
from labctl.engines.vllm import vllm_checks, vllm_settings
from labctl.kube import helm
from labctl.lab import charts
from labctl.lab.cluster import render
from labctl.lab.config import Lab
from labctl.models import hub, lora
from labctl.models.architecture import language_model
from labctl.spec.target import EngineOptions
from labctl.system import templates

# The chart has keys of its own for these, so they are not passed as arguments.
_CHART_SETTINGS = ("tensor_parallel_size", "enable_prefix_caching")
# A run stores these among its engine settings, but vLLM does not have them.
_LABCTL_SETTINGS = ("replicas", "adapter")
_UNSUPPORTED_PEFT_OPTIONS = (
    "modules_to_save", "trainable_token_indices", "use_dora", "bias", "lora_bias", "alora_invocation_tokens",
    "layer_replication", "use_qalora", "use_bdlora",
)  # fmt: skip
# Other ways to initialise an adapter, such as PiSSA, also change the base model's weights.
_SUPPORTED_INITIALISATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "lora_ga")
# The values of --max-lora-rank that vLLM accepts.
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


def check_model(lab: Lab, spec: EngineOptions, folders: lora.ModelFolders) -> None:
    """Raises InputError for an adapter or a quantized checkpoint that vLLM cannot load."""
    adapter_settings(spec, folders)
    quantization = hub.config_in(Path(folders.base)).get("quantization_config") or {}
    vllm_checks.check_quantization(quantization.get("quant_method"), lab.images.has_default_vllm)


def install(release: Release) -> None:
    if not (chart := Path(charts.SHARE_FOLDER) / helm.archive_name("vllm")).exists():
        raise LabError("the vLLM stack's chart is not on the share; run `labctl up --stage vllm`")
    cluster = release.cluster
    cluster.helm.install(cluster.kube, release.name, chart, values_for_lab(release), release.labels)


def values_for_lab(release: Release) -> dict[str, Any]:
    values = release.template_values()
    values["engine"] |= _engine_values(release.spec, release.folders, release.settings, release.spec.replicas)
    return charts.values(release.cluster.lab, "vllm", **values)


def values_for_user(
    engine: ManagedEngine, lab: Lab, spec: EngineOptions, folders: lora.ModelFolders, settings: Settings, replicas: int
) -> str:
    """A values file that does not depend on the lab. `spec` names one model and one GPU."""
    (values,) = render(
        lab,
        "kubernetes/6-vllm/serving",
        engine=_engine_values(spec, folders, settings, replicas)
        | {"resources": pod_resources(engine, spec, folders, settings)},
        placement=lab.placement(spec.site),
        model=folders.base_name if folders.revision else folders.base,
        name=model_slug(spec.model[0]) or "model",
        revision=folders.revision,
    )
    comments = [
        "# For the chart vllm-stack of the vLLM production stack: the engine as it was measured.",
        "# --max-model-len is that of the longest request measured; raise it if yours are longer.",
    ]
    if folders.adapter or not folders.revision:
        comments.append("# Paths under /work are on the lab's share: mount those folders there.")
    return "\n".join([*comments, templates.dump(values)])


def _engine_values(
    spec: EngineOptions, folders: lora.ModelFolders, settings: Settings, replicas: int
) -> dict[str, Any]:
    flags: dict[str, Any] = {"served_model_name": spec.model[0]}
    flags |= {name: value for name, value in settings.items() if name not in (*_CHART_SETTINGS, *_LABCTL_SETTINGS)}
    flags |= adapter_settings(spec, folders)
    if spec.trusts_remote_code:
        flags["trust_remote_code"] = True
    return {
        "replicas": replicas,
        "tensor_parallel_size": settings["tensor_parallel_size"],
        "prefix_caching": settings["enable_prefix_caching"],
        "arguments": [escaped(argument) for argument in vllm_settings.arguments(flags)],
    }


def adapter_settings(spec: EngineOptions, folders: lora.ModelFolders) -> dict[str, Any]:
    """The adapter gets the model's name, so that no request can reach the base model by mistake."""
    tokenizer = {"tokenizer": folders.tokenizer} if folders.tokenizer != folders.base else {}
    if not folders.adapter:
        return tokenizer
    config = lora.config_of(Path(folders.adapter))
    rank = max([config.get("r") or 8, *(config.get("rank_pattern") or {}).values()])
    unsupported = [name for name in _UNSUPPORTED_PEFT_OPTIONS if config.get(name) not in (None, False, [], "none")]
    if rank > _RANKS[-1]:
        unsupported.append(f"a rank over {_RANKS[-1]}")
    if _has_new_tokens(folders):
        unsupported.append("new tokens")
    if (initialisation := str(config.get("init_lora_weights", True)).lower()) not in _SUPPORTED_INITIALISATIONS:
        unsupported.append(f"init_lora_weights {initialisation}")
    if unsupported:
        raise InputError(
            f"vLLM cannot load an adapter with {unsupported[0]}; merge it into its base model, or pass --engine triton"
        )
    return tokenizer | {
        "served_model_name": "labctl-base",
        "enable_lora": True,
        "max_lora_rank": next(each for each in _RANKS if each >= rank),
        "lora_modules": [{"name": spec.model[0], "path": folders.adapter}],
    }


def _has_new_tokens(folders: lora.ModelFolders) -> bool:
    """vLLM silently ignores the embeddings that are saved with an adapter."""
    config, tokenizer = hub.config_in(Path(folders.base)), Path(folders.tokenizer, "tokenizer.json")
    added = json.loads(tokenizer.read_bytes()).get("added_tokens", []) if tokenizer.exists() else []
    return any(each["id"] >= language_model(config).get("vocab_size", math.inf) for each in added)
