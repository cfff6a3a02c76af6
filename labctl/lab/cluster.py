"""A lab and a connection to its cluster, from the user's machine or from one of its pods."""

import base64
import functools
import json
import os
import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

from labctl.core.errors import LabError
from labctl.kube.client import Kube, Object, labels_of, name_of
from labctl.kube.helm import Helm
from labctl.kube.labels import LAB_LABEL
from labctl.kube.share import INTERNAL_FOLDER, ShareClient, open_share
from labctl.lab.config import Lab, private_folder
from labctl.lab.lab_file import parse_lab
from labctl.lab.providers.interface import ProviderLab
from labctl.system import bundle, templates

Say = Callable[[str], None]
# A file in the private folder. It exists from when `down` has downloaded the results until the lab is used again.
RESULTS_DOWNLOADED = "results-are-home"


def code_folder() -> PurePosixPath:
    return INTERNAL_FOLDER / "code" / bundle.code_digest()


def environment_folder(lab: Lab) -> PurePosixPath:
    return INTERNAL_FOLDER / "environments" / bundle.requirements_digest(lab.images.python)


def render(lab: Lab, template: str, /, **values: Any) -> list[Object]:
    """Renders a template in kubernetes/ or workflows/. It may use `lab` and `pod`."""
    places = {"code": str(code_folder()), "environment": str(environment_folder(lab))}
    (pod,) = templates.render("kubernetes/pod", lab=lab, **places)
    return templates.render(template, lab=lab, pod=pod, **values)


@dataclass
class Cluster:
    lab: Lab
    kube: Kube
    say: Say

    @classmethod
    def of(cls, lab: ProviderLab, lab_file: Path, say: Say) -> Self:
        return cls(lab, Kube(lab.name, *lab.kube_context(lab_file)), say)

    @classmethod
    def from_pod(cls, say: Say) -> Self:
        kube = Kube(os.environ["LABCTL_NAMESPACE"], context=None)
        return cls(installed_lab(kube), kube, say)

    def as_installed(self) -> Self:
        """Uses the lab as `up` installed it. That differs from lab.yaml after `up --image` or an edit."""
        configmap = self.kube.get("ConfigMap", "labctl-lab")
        return replace(self, lab=_parse_configmap(configmap)) if configmap else self

    def for_new_work(self, lab_file: Path) -> Self:
        """Like `as_installed`, and records that `down` will have new results to download."""
        (private_folder(lab_file) / RESULTS_DOWNLOADED).unlink(missing_ok=True)
        return self.as_installed()

    @functools.cached_property
    def helm(self) -> Helm:
        return Helm(self.say)

    @property
    def monitoring(self) -> Kube:
        return self.kube.within(f"{self.lab.name}-monitoring")

    @property
    def gpu_operator(self) -> Kube:
        return self.kube.within(f"{self.lab.name}-gpu")

    @property
    def namespaces(self) -> list[Kube]:
        return [self.kube, self.monitoring, self.gpu_operator]

    @property
    def selector(self) -> str:
        """The label selector for everything that this lab created."""
        return f"{LAB_LABEL}={self.lab.name}"

    def labelled(self, obj: Object) -> Object:
        return obj | {"metadata": obj["metadata"] | {"labels": labels_of(obj) | {LAB_LABEL: self.lab.name}}}

    def owns(self, obj: Object) -> bool:
        return labels_of(obj).get(LAB_LABEL) == self.lab.name

    def apply(self, *objects: Object, kube: Kube | None = None) -> None:
        """Applies each object with this lab's label. It never overwrites an object that someone else created."""
        kube = kube or self.kube
        for obj in objects:
            if (existing := kube.get(obj["kind"], name_of(obj))) and not self.owns(existing):
                raise LabError(f"{obj['kind']} {name_of(obj)} does not belong to this lab; change `name` in lab.yaml")
            kube.apply(self.labelled(obj))

    def apply_template(self, name: str, kube: Kube | None = None, **values: Any) -> None:
        self.apply(*render(self.lab, name, **values), kube=kube)

    def store_secret(self, name: str, values: dict[str, str], kube: Kube | None = None) -> None:
        data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
        self.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}, kube=kube)

    def secret(self, name: str, kube: Kube | None = None) -> dict[str, str]:
        """The Secret's decoded values. Empty if it does not exist."""
        data = ((kube or self.kube).get("Secret", name) or {}).get("data", {})
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def make_login(self, name: str, key: str, kube: Kube | None = None, more: dict[str, str] | None = None) -> None:
        """Creates a Secret with a random password under `key`, unless it exists."""
        if not (kube or self.kube).get("Secret", name):
            self.store_secret(name, {key: secrets.token_hex(24)} | (more or {}), kube)

    def share(self) -> AbstractContextManager[ShareClient]:
        (pod,) = render(self.lab, "kubernetes/2-storage/files")
        return open_share(self.kube, self.labelled(pod), self.say)


def installed_lab(kube: Kube) -> Lab:
    """The lab as `up` last installed it."""
    if not (configmap := kube.get("ConfigMap", "labctl-lab")):
        raise LabError(f"namespace {kube.namespace} has no lab installed; run `labctl up`")
    return _parse_configmap(configmap)


def _parse_configmap(configmap: Object) -> Lab:
    return parse_lab(json.loads(configmap["data"]["lab.json"]), "ConfigMap labctl-lab")
