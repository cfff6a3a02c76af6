"""A lab in Selectel's Managed Kubernetes."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from labctl.core.errors import InputError
from labctl.lab.providers.interface import CloudLab, TerraformModule
from labctl.spec.value_types import Name
from labctl.system import bundle

_LOGIN_VARIABLES = ("OS_AUTH_URL", "OS_DOMAIN_NAME", "OS_USERNAME", "OS_PASSWORD")


class SelectelLab(CloudLab):
    project: Name | None = None

    @classmethod
    def example_fields(cls) -> dict[str, Any]:
        return {"region": "ru-7", "gpus": {"t4": {"flavor": "3031", "zone": "ru-7a", "max_count": 1, "price": None}}}

    @classmethod
    def write_extra_files(cls, folder: Path, say: Callable[[str], None]) -> None:
        if (envrc := folder / ".envrc").exists():
            return
        with (folder / ".gitignore").open("a") as ignored:
            ignored.write("\n.envrc\n")
        envrc.touch(0o600)
        example = (bundle.ROOT / "terraform" / "selectel" / ".envrc.example").read_text()
        envrc.write_text(example.partition("\n")[2])  # The first line tells the reader to copy the file.
        say(f"Wrote {envrc}, which git ignores. Fill in your credentials, then `source` it.")

    @model_validator(mode="after")
    def _check_flavors(self) -> Self:
        if len({gpu.flavor for gpu in self.gpus.values()}) < len(self.gpus):
            raise ValueError("two GPUs have the same flavor; list each flavor once")
        return self

    @property
    def module(self) -> TerraformModule:
        return TerraformModule(
            share_output="sfs_address",
            share_types=("openstack_sharedfilesystem_share_v2",),
            slow_types=("selectel_mks_cluster_v1", "selectel_mks_nodegroup_v1"),
            project_variable="project_id",
        )

    @property
    def _project_id(self) -> str | None:
        return self.project or os.environ.get("OS_PROJECT_ID") or os.environ.get("TF_VAR_project_id")  # noqa: SIM112

    def check_login(self) -> None:
        missing = [name for name in _LOGIN_VARIABLES if not os.environ.get(name)]
        if not self.terraform.get("project_id", self._project_id):
            missing.append("OS_PROJECT_ID")
        if missing:
            raise InputError(
                f"Selectel needs {', '.join(missing)}; fill in and `source` the .envrc that `labctl init` wrote"
            )

    def terraform_variables(self) -> dict[str, Any]:
        flavors_by_zone: dict[str, list[str]] = {}
        for gpu in self.gpus.values():
            flavors_by_zone.setdefault(gpu.zone[-1], []).append(gpu.flavor)
        return {
            "name": self.name,
            "region": self.region,
            "project_id": self._project_id,
            "gpu_az_flavors": flavors_by_zone,
            "sfs_size": self.storage.size_gb,
            "gpu_pools": {
                gpu.flavor: {"name": name, "max_nodes": gpu.max_nodes, "preemptible": gpu.preemptible}
                for name, gpu in self.gpus.items()
            },
        }
