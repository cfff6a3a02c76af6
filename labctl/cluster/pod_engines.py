"""What differs between vLLM and Triton in a pod."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labctl.cluster import engine_pods, helm_values, releases
from labctl.core.errors import LabError
from labctl.engines.triton import triton_server
from labctl.engines.triton.triton_api import triton_name
from labctl.engines.vllm import vllm_settings
from labctl.kube import helm
from labctl.kube.client import Object, name_of
from labctl.lab import charts
from labctl.lab.cluster import Cluster, render
from labctl.models import hub, lora
from labctl.serving import monitoring
from labctl.serving.server import Server
from labctl.sites.url import endpoint_of
from labctl.spec.target import EngineOptions


class Vllm:
    name, title, health = "vllm", "vLLM", "/health"

    def __init__(self, cluster: Cluster, spec: EngineOptions, folders: lora.Folders) -> None:
        self._cluster, self._spec, self._folders = cluster, spec, folders
        self._extras, config = helm_values.for_adapter(spec, folders), hub.config_in(Path(folders.base))
        self._given = vllm_settings.for_model(config) | spec.set
        method = (config.get("quantization_config") or {}).get("quant_method")
        vllm_settings.check_quantization(method, cluster.lab.images.has_usual_vllm)

    def sized(self, given: Mapping[str, Any], tokens: int, context: int | None, streams: int) -> dict[str, Any]:
        return vllm_settings.sized(vllm_settings.parse({**self._given, **given}), tokens, context, streams)

    def install(self, engine: Object, settings: dict[str, Any], scratch: Path) -> None:
        cluster, spec = self._cluster, self._spec
        if not (chart := Path(charts.SHARE_FOLDER) / helm.archive_name("vllm")).exists():
            raise LabError("the vLLM stack's chart is not on the share; run `labctl up --stage vllm`")
        engine = engine | helm_values.vllm_values(spec, settings | self._extras)
        engine["weights"] = self._folders.base.replace("$", "$$")
        rendered = charts.values(cluster.lab, "vllm", engine=engine, placement=cluster.lab.placement(spec.site))
        cluster.helm.install(cluster.kube, engine["release"], chart, rendered, engine["labels"])

    def describe(self, server: Server, pods: list[Object]) -> None:
        # Each engine is read at its own address. The router's page has figures of its own under the same names.
        endpoints = [endpoint_of(self._spec, engine_pods.url_of(pod), "") for pod in pods]
        server.versions["vllm"] = _version(pods[0], "/version")
        if self._spec.records_telemetry:
            monitoring.add_engines(server, [monitoring.MetricsPage.fetch(each, "/metrics") for each in endpoints])
        _expect_dcgm(server, self._cluster, self._spec, pods)


class Triton:
    name, title, health = "triton", "Triton", triton_server.READY

    def __init__(self, cluster: Cluster, spec: EngineOptions, folders: lora.Folders) -> None:
        self._cluster, self._spec, self._folders = cluster, spec, folders
        self._libraries = triton_server.libraries_for_the_image(cluster.say)

    def sized(self, given: Mapping[str, Any], tokens: int, context: int | None, streams: int) -> dict[str, Any]:
        settings = triton_server.Settings.parse({**self._spec.set, **given})
        return settings.sized(tokens, streams, on_gpu=True, most_tokens=context).model_dump(exclude_none=True)

    def install(self, engine: Object, settings: dict[str, Any], scratch: Path) -> None:
        lab, spec = self._cluster.lab, self._spec
        name, trusts = triton_name(spec.model[0]), spec.trusts_remote_code
        triton_server.write_repository(scratch, name, self._folders, triton_server.Settings.parse(settings), trusts)
        known = {"engine": engine, "placement": lab.placement(spec.site), "ready": self.health}
        known["arguments"] = triton_server.arguments(scratch, "0.0.0.0", engine_pods.PORT)
        known["environment"] = triton_server.ENVIRONMENT | {"PYTHONPATH": str(self._libraries)}
        self._cluster.kube.create(render(lab, "kubernetes/9-triton/engine", **known)[0])

    def describe(self, server: Server, pods: list[Object]) -> None:
        server.versions["triton"] = _version(pods[0], "/v2")
        weights_mib, device = triton_server.loaded(self._cluster.kube.log(name_of(pods[0]), "triton")) or (None, "cuda")
        server.hardware["weights_mib"] = weights_mib
        if device != "cuda":
            server.doubts.append("torch found no GPU in the engine's pod, and ran on its CPU")
        _expect_dcgm(server, self._cluster, self._spec, pods)


def _expect_dcgm(server: Server, cluster: Cluster, spec: EngineOptions, pods: list[Object]) -> None:
    if spec.records_telemetry:
        monitoring.expect_dcgm(server, cluster.lab.prometheus_url, releases.release_of(pods[0]))


def _version(pod: Object, path: str) -> str:
    return str(json.loads(engine_pods.page(pod, path) or "{}").get("version", "unknown"))
