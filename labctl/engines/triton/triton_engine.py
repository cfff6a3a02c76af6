"""Triton with labctl's own Python model, which runs on this machine and on the cluster."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from labctl.engines.engine import ManagedEngine
from labctl.system.crash_patterns import CrashPatterns

if TYPE_CHECKING:
    from labctl.engines.base_settings import SlotSettings
    from labctl.engines.launcher import Launcher
    from labctl.engines.release import Release
    from labctl.kube.client import Object
    from labctl.lab.cluster import Cluster
    from labctl.models import lora
    from labctl.serving.endpoint import ServerApi
    from labctl.serving.server import Server
    from labctl.spec.target import EngineOptions


class Triton(ManagedEngine):
    name, title = "triton", "Triton"
    runs_locally = runs_on_cluster = loads_peft = True
    speaks_openai = names_itself = False
    manifest = "kubernetes/9-triton/engine"
    ready_path, version_paths = "/v2/health/ready", ("/v2",)
    crash_patterns = CrashPatterns(causes=(r"failed to load '.*?: (\w+Error: .*?)(?:\\n\\nAt:|$)",))

    def own_api(self) -> "ServerApi":
        from labctl.engines.triton.triton_api import TritonApi

        return TritonApi()

    def settings_model(self) -> "type[SlotSettings]":
        from labctl.engines.triton.triton_server import TritonSettings

        return TritonSettings

    def launcher(self, spec: "EngineOptions", model: "lora.ModelWithAdapter", say: Callable[[str], None]) -> "Launcher":
        from labctl.engines.triton.triton_server import TritonLauncher

        return TritonLauncher(spec, model, say, self.parse_settings(spec.set))

    def prepare_pod(self, cluster: "Cluster", spec: "EngineOptions", folders: "lora.ModelFolders") -> None:
        from labctl.engines.triton import triton_install

        triton_install.libraries_for_the_image(cluster.say)

    def install(self, release: "Release") -> None:
        from labctl.engines.release import POD_PORT
        from labctl.engines.triton import triton_install, triton_server

        triton_server.write_repository(release.scratch, release.spec, release.folders, release.settings)
        libraries = triton_install.libraries_for_the_image(release.cluster.say)
        release.create(
            self.manifest,
            arguments=triton_server.arguments(release.scratch, "0.0.0.0", POD_PORT),
            environment=triton_install.ENVIRONMENT | {"PYTHONPATH": str(libraries)},
        )

    def describe_pod(self, server: "Server", cluster: "Cluster", pod: "Object") -> None:
        from labctl.engines.triton import triton_server

        log = cluster.kube.log(pod["metadata"]["name"], "triton")
        server.hardware["weights_mib"], device = triton_server.loaded_weights(log) or (None, "cuda")
        if device != "cuda":
            server.problems.append("torch found no GPU in the engine's pod, and ran on its CPU")
