"""The part of a lab that Terraform makes."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any

import yaml

from labctl.core.errors import InputError, LabError, suggestion
from labctl.files.atomic import replacing
from labctl.lab.cluster import Say
from labctl.lab.config import Lab
from labctl.provision import terraform

_SELECTEL_LOGIN = ("OS_AUTH_URL", "OS_DOMAIN_NAME", "OS_USERNAME", "OS_PASSWORD")
_SHARES = ("openstack_sharedfilesystem_share_v2", "google_filestore_instance")
# Their providers record these only once they are ready. One whose making is cut off may stand, unknown to the state.
_SLOW_TO_RECORD = ("selectel_mks_", "google_filestore_instance", "google_container_cluster")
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


def doubt(module: Path) -> str | None:
    if not (addresses := [each for each in terraform.unrecorded(module) if each.startswith(_SLOW_TO_RECORD)]):
        return None
    return (
        f"Terraform once began to make {', '.join(addresses)} and lost track of it. If the cloud's console shows one "
        "more than the lab should have, it costs money, and only you can delete it."
    )


class Cloud:
    def __init__(self, lab: Lab, folder: Path, say: Say) -> None:
        check_login(lab)
        self._lab, self._folder, self._say = lab, folder, say
        self._terraform = terraform.Terraform(lab.provider, folder / lab.provider, say)

    def plan(self) -> list[terraform.Change]:
        wanted, project = variables(self._lab), self._terraform.applied().get("project_id")
        # Seen from another project the lab's resources are gone, and would be forgotten while they are billed.
        if project not in (None, wanted["project_id"]) and providers_in_use(self._folder):
            raise InputError(f"this lab still has resources in project {project}; run `labctl down` first")
        changes = self._terraform.plan(wanted)
        lost = (each for each in changes if each.action in ("delete", "replace") and not each.unfinished)
        if any(each.address.startswith(_SHARES) for each in lost):
            raise InputError("this change would destroy the share; run `labctl down` first, which copies the results")
        return changes

    def plan_destruction(self) -> list[terraform.Change]:
        return self._terraform.plan(None, destroy=True)

    def apply(self) -> None:
        """The last plan."""
        try:
            self._terraform.apply(finishing=_SLOW_TO_RECORD)
        except (LabError, KeyboardInterrupt):
            if message := doubt(self._folder / self._lab.provider):
                self._say(message)
            raise
        self._write_kubeconfig()

    def renew_login(self) -> None:
        """Selectel changes a cluster's certificates every month."""
        if (self._folder / "kubeconfig").exists():
            with contextlib.suppress(LabError):  # What is half destroyed may not be readable.
                self._terraform.refresh()
                self._write_kubeconfig(or_remove=False)

    def _write_kubeconfig(self, or_remove: bool = True) -> None:
        kubeconfig = self._folder / "kubeconfig"
        if not (text := self._terraform.outputs().get("kubeconfig")):
            if or_remove:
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
