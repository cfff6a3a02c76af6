"""Runs Helm on the charts whose versions kubernetes/charts.yaml pins."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from labctl.core.errors import InputError
from labctl.files.atomic import digest
from labctl.kube.client import Kube, Object, labels_of
from labctl.system import bundle, processes, programs, templates

# These environment variables could point Helm at another cluster, or hide its releases.
_OVERRIDES = ("HELM_KUBE", "HELM_NAMESPACE", "HELM_DRIVER")


def pinned(component: str) -> dict[str, str]:
    """The chart's `name`, `version` and `repository`."""
    return dict(yaml.safe_load((bundle.ROOT / "kubernetes" / "charts.yaml").read_bytes())[component])


def archive_name(component: str) -> str:
    return "{name}-{version}.tgz".format_map(pinned(component))


class Helm:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._program = programs.find("helm", say)

    def fetch(self, component: str, mirror: str | None) -> Path:
        """The chart's archive. A mirror is a repository, an OCI prefix, or a folder of archives."""
        chart = pinned(component)
        source = (mirror or chart["repository"]).rstrip("/")
        if "://" not in source:
            if not (archive := Path(source) / archive_name(component)).is_file():
                raise InputError(f"mirrors.charts: {archive} does not exist")
            return archive
        archive = programs.cache_folder() / "charts" / digest(source) / archive_name(component)
        if not archive.exists():
            archive.parent.mkdir(parents=True, exist_ok=True)
            where = [f"{source}/{chart['name']}"] if source.startswith("oci:") else [chart["name"], f"--repo={source}"]
            with tempfile.TemporaryDirectory(dir=archive.parent) as folder:
                action = f"fetch the chart {chart['name']} (to use another source, set mirrors.charts in lab.yaml)"
                self._run(action, "pull", *where, f"--version={chart['version']}", f"--destination={folder}")
                next(Path(folder).iterdir()).replace(archive)
        return archive

    def render(
        self, chart: Path, release: str, namespace: str, values: Mapping[str, Any], version: str
    ) -> list[Object]:
        """The objects that installing the chart would create on that `version` of Kubernetes, including CRDs."""
        options = [f"--namespace={namespace}", "--include-crds", f"--kube-version={version}"]
        return templates.documents(
            self._run(f"render {chart.name}", "template", release, chart, *options, values=values)
        )

    def install(
        self, kube: Kube, release: str, chart: Path, values: Mapping[str, Any], labels: Mapping[str, str]
    ) -> None:
        """Skips the chart's CRDs, and does not wait for the pods: the caller can explain why one is not ready."""
        # After an interrupted install, Helm refuses to change the release until that attempt's record is deleted.
        for record in kube.find("Secret", f"owner=helm,name={release}"):
            if labels_of(record)["status"].startswith("pending"):
                kube.delete("Secret", record["metadata"]["name"])
        options = ["--install", "--skip-crds", "--history-max=3", *(f"--labels={k}={v}" for k, v in labels.items())]
        self._run(
            f"install {release}", "upgrade", release, chart, *options, *kube.flags("--kube-context"), values=values
        )

    def uninstall(self, kube: Kube, release: str) -> None:
        self._run(f"uninstall {release}", "uninstall", release, "--ignore-not-found", *kube.flags("--kube-context"))

    def _run(self, action: str, *arguments: str | Path, values: Mapping[str, Any] | None = None) -> str:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_OVERRIDES)}
        command = [self._program, *arguments, *([] if values is None else ["--values=-"])]
        return processes.run(command, action, templates.literal(values).encode(), env=environment)


def releases(kube: Kube, labels: str) -> dict[str, dict[str, str]]:
    """The releases that match this label selector: all labels of each, by its name."""
    return {labels_of(record)["name"]: labels_of(record) for record in kube.find("Secret", f"owner=helm,{labels}")}
