"""Values for the Helm chart of the vLLM production stack: for the lab's own release, and for the user's."""

from pathlib import Path
from typing import Any

from labctl.core.errors import LabError
from labctl.core.notation import model_slug
from labctl.engines.engine import ManagedEngine, Settings
from labctl.engines.release import STORED_BY_LABCTL, Release, escaped, pod_resources
from labctl.engines.vllm import vllm_model, vllm_settings
from labctl.kube import helm
from labctl.lab import charts
from labctl.lab.cluster import render
from labctl.lab.config import Lab
from labctl.models import lora
from labctl.spec.target import EngineOptions
from labctl.system import templates

# The chart has keys of its own for these, so they are not passed as arguments.
_CHART_SETTINGS = ("tensor_parallel_size", "enable_prefix_caching")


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
    passed = {name: value for name, value in settings.items() if name not in (*_CHART_SETTINGS, *STORED_BY_LABCTL)}
    flags = vllm_model.flags(spec, folders, passed)
    return {
        "replicas": replicas,
        "tensor_parallel_size": settings["tensor_parallel_size"],
        "prefix_caching": settings["enable_prefix_caching"],
        "arguments": [escaped(argument) for argument in vllm_settings.arguments(flags)],
    }
