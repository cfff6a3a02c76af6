"""Creates and destroys a cloud lab's resources with Terraform, and refuses changes that would lose track of them."""

import contextlib
from pathlib import Path
from typing import Any

import yaml

from labctl.core.errors import InputError, LabError, suggestion
from labctl.files.atomic import replacing
from labctl.lab.cluster import Say
from labctl.lab.config import Lab
from labctl.lab.providers.interface import CloudLab
from labctl.provision import terraform


def variables(lab: CloudLab) -> dict[str, Any]:
    known = terraform.variables_of(lab.provider)
    if unknown := [name for name in lab.terraform if name not in known]:
        raise InputError(f"terraform: {lab.provider} has no variable {unknown[0]}{suggestion(unknown[0], known)}")
    return lab.terraform_variables() | lab.terraform


def providers_in_use(folder: Path) -> list[str]:
    """The providers whose state in the lab's private folder has resources, even those that this labctl lacks."""
    return sorted(module.name for module in folder.glob("*/") if terraform.resources(module))


def refuse_other_providers(lab: Lab, folder: Path) -> None:
    if others := [provider for provider in providers_in_use(folder) if provider != lab.provider]:
        raise InputError(f"this lab still has resources at {others[0]}; set that provider again and run `labctl down`")


def warn_of_untracked_resources(lab: CloudLab, folder: Path, say: Say) -> None:
    if addresses := [
        each for each in terraform.unfinished(folder / lab.provider) if each.startswith(lab.module.slow_types)
    ]:
        say(
            f"Terraform started to create {', '.join(addresses)} but did not finish, so it may not be in the state. "
            "Check the cloud's console for an extra one. It would be billed, and labctl cannot delete it."
        )


class CloudResources:
    def __init__(self, lab: CloudLab, folder: Path, say: Say) -> None:
        lab.check_login()
        self._lab, self._folder, self._say = lab, folder, say
        self._kubeconfig = folder / "kubeconfig"
        self._terraform = terraform.Terraform(lab.provider, folder / lab.provider, say)

    def plan(self) -> list[terraform.Change]:
        wanted, module = variables(self._lab), self._lab.module
        project = self._terraform.applied_variables().get(module.project_variable)
        # From another project Terraform cannot see the resources, and would forget them while they are still billed.
        if project not in (None, wanted[module.project_variable]) and providers_in_use(self._folder):
            raise InputError(f"this lab still has resources in project {project}; run `labctl down` first")
        changes = self._terraform.plan(wanted)
        deleted = (each for each in changes if each.action in ("delete", "replace") and not each.tainted)
        if any(each.address.startswith(module.share_types) for each in deleted):
            raise InputError("this change would destroy the share; run `labctl down` first, which saves the results")
        return changes

    def plan_destruction(self) -> list[terraform.Change]:
        return self._terraform.plan(None, destroy=True)

    def apply(self) -> None:
        """Applies the last plan."""
        try:
            self._terraform.apply(self._lab.module.slow_types)
        except (LabError, KeyboardInterrupt):
            warn_of_untracked_resources(self._lab, self._folder, self._say)
            raise
        if not self._write_kubeconfig():
            self._kubeconfig.unlink(missing_ok=True)

    def renew_kubeconfig(self) -> None:
        """Some clouds rotate a cluster's certificates: Selectel does so every month."""
        if self._kubeconfig.exists():
            with contextlib.suppress(LabError):  # A partly destroyed cluster may not be readable.
                self._terraform.refresh()
                self._write_kubeconfig()

    def _write_kubeconfig(self) -> bool:
        """Returns whether the state has one."""
        if not (text := self._terraform.outputs().get("kubeconfig")):
            return False
        config = yaml.safe_load(text)
        config["contexts"][0]["name"] = config["current-context"] = self._lab.name
        with replacing(self._kubeconfig) as temporary:
            temporary.touch(0o600)
            temporary.write_text(yaml.safe_dump(config))
        return True

    def lab_with_share(self) -> CloudLab:
        """The lab with the share's address as its storage.nfs."""
        address = self._terraform.outputs().get(self._lab.module.share_output)
        return self._lab.model_copy(update={"storage": self._lab.storage.model_copy(update={"nfs": address})})
