"""A lab in Google Kubernetes Engine."""

import shutil
from typing import Any, ClassVar

from labctl.core.errors import InputError
from labctl.lab.config import GpuOperatorMode, Gpus
from labctl.lab.providers.interface import CloudGpu, CloudLab, TerraformModule
from labctl.spec.value_types import Name

_FILESTORE_MINIMUM_GB = 1024


class GkeGpu(CloudGpu):
    accelerator: Name


class GkeLab(CloudLab):
    project: Name
    gpus: Gpus[GkeGpu]
    # The module creates nodes without a driver.
    gpu_operator: GpuOperatorMode = "full"

    toolkit_environment: ClassVar[dict[str, str]] = {"RUNTIME_CONFIG_SOURCE": "file"}

    @classmethod
    def example_fields(cls) -> dict[str, Any]:
        l4 = {"flavor": "g2-standard-8", "accelerator": "nvidia-l4", "zone": "us-central1-b"}
        return {"project": None, "region": "us-central1", "gpus": {"l4": l4 | {"max_count": 1, "price": None}}}

    @property
    def module(self) -> TerraformModule:
        return TerraformModule(
            share_output="nfs_address",
            share_types=("google_filestore_instance",),
            slow_types=("google_filestore_instance", "google_container_cluster"),
            project_variable="project_id",
        )

    def check_login(self) -> None:
        if not shutil.which(plugin := "gke-gcloud-auth-plugin"):
            raise InputError(f"GKE needs {plugin} on PATH; run `gcloud components install {plugin}`")

    def terraform_variables(self) -> dict[str, Any]:
        copied = {"accelerator", "zone", "per_node", "preemptible"}
        return {
            "name": self.name,
            "region": self.region,
            "project_id": self.project,
            "share_size_gb": max(self.storage.size_gb, _FILESTORE_MINIMUM_GB),
            "gpu_pools": {
                name: {"machine_type": gpu.flavor, "max_nodes": gpu.max_nodes, **gpu.model_dump(include=copied)}
                for name, gpu in self.gpus.items()
            },
        }
