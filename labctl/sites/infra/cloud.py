"""The part of a lab that Terraform makes."""

import os
import shutil
from pathlib import Path
from typing import Any

import yaml

from labctl.adapters import terraform
from labctl.adapters.files import replacing
from labctl.core.errors import InputError, suggestion
from labctl.core.lab import Lab
from labctl.sites.infra.cluster import Say

_SELECTEL_LOGIN = ("OS_AUTH_URL", "OS_DOMAIN_NAME", "OS_USERNAME", "OS_PASSWORD")
_SHARES = ("openstack_sharedfilesystem_share_v2", "google_filestore_instance")
_FILESTORE_LEAST_GB = 1024


def variables(lab: Lab) -> dict[str, Any]:
    found: dict[str, Any] = {"name": lab.name, "region": lab.region}
    found["project_id"] = lab.project or os.environ.get("OS_PROJECT_ID") or os.environ.get("TF_VAR_project_id")  # noqa: SIM112
    pools = {name: {"max_nodes": gpu.max_nodes, "preemptible": gpu.preemptible} for name, gpu in lab.gpus.items()}
    if lab.provider == "selectel":
        zones: dict[str, list[str | None]] = {}
        for gpu in lab.gpus.values():
            zones.setdefault(str(gpu.zone)[-1], []).append(gpu.flavor)
        found |= {"gpu_az_flavors": zones, "sfs_size": lab.storage.size_gb}
        found["gpu_pools"] = {gpu.flavor: {"name": name, **pools[name]} for name, gpu in lab.gpus.items()}
    else:
        found["share_size_gb"] = max(lab.storage.size_gb, _FILESTORE_LEAST_GB)
        found["gpu_pools"] = {
            name: {
                "machine_type": gpu.flavor,
                **gpu.model_dump(include={"accelerator", "zone", "per_node"}),
                **pools[name],
            }
            for name, gpu in lab.gpus.items()
        }
    known = terraform.variables_of(lab.provider)
    if unknown := [name for name in lab.terraform if name not in known]:
        raise InputError(f"terraform: {lab.provider} has no variable {unknown[0]}{suggestion(unknown[0], known)}")
    return found | lab.terraform


def check_login(lab: Lab) -> None:
    """That there is one. Terraform's plan then tries it."""
    if lab.provider == "selectel":
        missing = [name for name in _SELECTEL_LOGIN if not os.environ.get(name)]
        if missing := missing + ["OS_PROJECT_ID"] * (not variables(lab)["project_id"]):
            raise InputError(f"Selectel needs {', '.join(missing)}; `labctl init --provider selectel` writes an .envrc")
    elif not shutil.which("gke-gcloud-auth-plugin"):
        raise InputError("GKE needs gke-gcloud-auth-plugin on PATH: `gcloud components install gke-gcloud-auth-plugin`")


def providers_in_use(folder: Path) -> list[str]:
    return [provider for provider in ("selectel", "gke") if terraform.resources(folder / provider)]


def refuse_other_providers(lab: Lab, folder: Path) -> None:
    if others := [provider for provider in providers_in_use(folder) if provider != lab.provider]:
        raise InputError(f"this lab still has resources at {others[0]}; set that provider again and run `labctl down`")


class Cloud:
    def __init__(self, lab: Lab, folder: Path, say: Say) -> None:
        check_login(lab)
        self._lab, self._folder = lab, folder
        self._terraform = terraform.Terraform(lab.provider, folder / lab.provider, say)

    def plan(self) -> list[terraform.Change]:
        changes = self._terraform.plan(variables(self._lab))
        if any(c.address.startswith(_SHARES) and c.action in ("delete", "replace") for c in changes):
            raise InputError("this change would destroy the share; run `labctl down` first, which copies the results")
        return changes

    def plan_destruction(self) -> list[terraform.Change]:
        return self._terraform.plan(None, destroy=True)

    def apply(self) -> None:
        """The last plan. The kubeconfig follows what then stands."""
        self._terraform.apply()
        kubeconfig = self._folder / "kubeconfig"
        if not (text := self._terraform.outputs().get("kubeconfig")):
            kubeconfig.unlink(missing_ok=True)
            return
        config = yaml.safe_load(text)
        config["contexts"][0]["name"] = config["current-context"] = self._lab.name
        with replacing(kubeconfig) as temporary:
            temporary.touch(0o600)
            temporary.write_text(yaml.safe_dump(config))

    def nfs_address(self) -> str | None:
        outputs = self._terraform.outputs()
        return outputs.get("sfs_address") or outputs.get("nfs_address")
