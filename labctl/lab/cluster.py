"""A lab together with the way into its cluster, from the user's machine or from one of its pods."""

import base64
import contextlib
import functools
import os
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

from labctl.core.errors import LabError
from labctl.kube.client import Kube, Object, labels_of, name_of
from labctl.kube.helm import Helm
from labctl.kube.share import OWN, Share, opened
from labctl.lab.config import LAB_LABEL, Lab
from labctl.system import bundle, templates

Say = Callable[[str], None]
# In the private folder, from when `down` has copied the results until the lab is used again.
RESULTS_ARE_HOME = "results-are-home"


def private_folder(lab_file: Path) -> Path:
    """Where a lab's state and kubeconfig lie."""
    return lab_file.absolute().parent / ".labctl" / lab_file.stem


def code_folder() -> PurePosixPath:
    return OWN / "code" / bundle.code_digest()


def environment_folder(lab: Lab) -> PurePosixPath:
    return OWN / "environments" / bundle.requirements_digest(lab.images.python)


def render(lab: Lab, template: str, /, **values: Any) -> list[Object]:
    """A template in kubernetes/ or workflows/, which may use `lab` and `pod`."""
    places = {"code": str(code_folder()), "environment": str(environment_folder(lab))}
    (pod,) = templates.render("kubernetes/pod", lab=lab, **places)
    return templates.render(template, lab=lab, pod=pod, **values)


@dataclass
class Cluster:
    lab: Lab
    kube: Kube
    say: Say

    @classmethod
    def of(cls, lab: Lab, lab_file: Path, say: Say) -> Self:
        if not lab.in_cloud:
            return cls(lab, Kube(lab.name, lab.context, lab.kubeconfig), say)
        if not (kubeconfig := private_folder(lab_file) / "kubeconfig").exists():
            raise LabError(f"the lab of {lab_file} has no cluster; `labctl up` makes it")
        return cls(lab, Kube(lab.name, lab.name, kubeconfig), say)

    @classmethod
    def around_this_pod(cls, say: Say) -> Self:
        kube = Kube(os.environ["LABCTL_NAMESPACE"], context=None)
        return cls(installed_lab(kube), kube, say)

    def as_installed(self) -> Self:
        """With the lab that the cluster holds, which `up --image` or an edit since can make differ from the file."""
        found = self.kube.get("ConfigMap", "labctl-lab")
        return replace(self, lab=_lab_in(found)) if found else self

    def to_be_used(self, lab_file: Path) -> Self:
        """As installed, for work whose results `down` must then fetch."""
        (private_folder(lab_file) / RESULTS_ARE_HOME).unlink(missing_ok=True)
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
    def ours(self) -> str:
        """The selector of all that this lab made."""
        return f"{LAB_LABEL}={self.lab.name}"

    def labelled(self, wanted: Object) -> Object:
        return wanted | {"metadata": wanted["metadata"] | {"labels": labels_of(wanted) | {LAB_LABEL: self.lab.name}}}

    def made(self, found: Object) -> bool:
        return labels_of(found).get(LAB_LABEL) == self.lab.name

    def apply(self, *objects: Object, kube: Kube | None = None) -> None:
        """Marks each as this lab's. One that someone else made under the same name is never taken over."""
        kube = kube or self.kube
        for wanted in objects:
            if (found := kube.get(wanted["kind"], name_of(wanted))) and not self.made(found):
                raise LabError(f"{wanted['kind']} {name_of(wanted)} exists and is not this lab's; change `name`")
            kube.apply(self.labelled(wanted))

    def apply_template(self, name: str, kube: Kube | None = None, **values: Any) -> None:
        self.apply(*render(self.lab, name, **values), kube=kube)

    def store_secret(self, name: str, values: dict[str, str], kube: Kube | None = None) -> None:
        data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
        self.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}, kube=kube)

    def secret(self, name: str, kube: Kube | None = None) -> dict[str, str]:
        """Empty if there is none."""
        data = ((kube or self.kube).get("Secret", name) or {}).get("data", {})
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def make_login(self, name: str, key: str, kube: Kube | None = None, more: dict[str, str] | None = None) -> None:
        """A random password under `key`, made once."""
        if not (kube or self.kube).get("Secret", name):
            self.store_secret(name, {key: secrets.token_hex(24)} | (more or {}), kube)

    @contextlib.contextmanager
    def share(self) -> Iterator[Share]:
        (pod,) = render(self.lab, "kubernetes/2-storage/files")
        with opened(self.kube, self.labelled(pod), self.say) as share:
            yield share


def installed_lab(kube: Kube) -> Lab:
    """The lab as `up` last installed it."""
    if not (found := kube.get("ConfigMap", "labctl-lab")):
        raise LabError(f"namespace {kube.namespace} holds no lab; run `labctl up`")
    return _lab_in(found)


def _lab_in(configmap: Object) -> Lab:
    return Lab.model_validate_json(configmap["data"]["lab.json"])
