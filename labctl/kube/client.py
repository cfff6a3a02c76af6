"""The Kubernetes API, in plain dictionaries, for one named context and one namespace."""

import copy
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import kubernetes
import urllib3

from labctl.core.errors import InputError, LabError, suggestion

Object = dict[str, Any]

_GROUPS = {
    "v1": "ConfigMap Event Namespace Node PersistentVolume PersistentVolumeClaim Pod ResourceQuota Secret Service "
    "ServiceAccount",
    "apiextensions.k8s.io/v1": "CustomResourceDefinition",
    "apps/v1": "DaemonSet Deployment ReplicaSet StatefulSet",
    "argoproj.io/v1alpha1": "Workflow WorkflowTemplate",
    "authorization.k8s.io/v1": "SelfSubjectAccessReview",
    "batch/v1": "CronJob Job",
    "labctl.dev/v1alpha1": "Benchmark",
    "monitoring.coreos.com/v1": "PodMonitor Prometheus",
    "networking.k8s.io/v1": "NetworkPolicy",
    "node.k8s.io/v1": "RuntimeClass",
    "nvidia.com/v1": "ClusterPolicy",
    "rbac.authorization.k8s.io/v1": "ClusterRole ClusterRoleBinding Role RoleBinding",
    "storage.k8s.io/v1": "StorageClass",
}
_VERSIONS = {kind: version for version, kinds in _GROUPS.items() for kind in kinds.split()}
_CLUSTER_WIDE = re.compile(r"Cluster.*|.*(Class|Definition|Review)|Namespace|Node|PersistentVolume")
_TIMEOUTS_S = (10, 60)


class ApiError(LabError):
    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        # None if the server was not reached.
        self.status = status

    @property
    def passing(self) -> bool:
        return self.status is None or self.status == 429 or self.status >= 500


def contexts(kubeconfig: Path | None) -> list[str]:
    try:
        merged = kubernetes.config.kube_config.KubeConfigMerger(_paths(kubeconfig)).config
        return [context["name"] for context in merged["contexts"]] if merged is not None else []
    except Exception as error:  # The client passes on whatever a damaged file raises, with its text.
        raise InputError(f"cannot read the kubeconfig {_paths(kubeconfig)} ({type(error).__name__})") from None


def _paths(kubeconfig: Path | None) -> str:
    return str(kubeconfig or os.environ.get("KUBECONFIG") or Path("~/.kube/config").expanduser())


class Kube:
    """With no `context`, it is the pod's own account. The kubeconfig's current context is never used."""

    def __init__(self, namespace: str, context: str | None, kubeconfig: Path | None = None) -> None:
        self.namespace, self.context, self.kubeconfig = namespace, context, kubeconfig
        settings = kubernetes.client.Configuration()
        settings.connection_pool_maxsize = 16
        if context and context not in (known := contexts(kubeconfig)):
            hint = suggestion(context, known) or f"; it has {', '.join(known) or 'none'}"
            raise InputError(f"{_paths(kubeconfig)} has no context {context}{hint}")
        try:
            if context:
                kubernetes.config.load_kube_config(_paths(kubeconfig), context, settings, persist_config=False)
            else:
                kubernetes.config.load_incluster_config(settings)
        except kubernetes.config.ConfigException as error:
            raise InputError(f"cannot log in to the cluster: {error}") from error
        self._client = kubernetes.client.ApiClient(settings)

    def within(self, namespace: str) -> Self:
        """The same cluster; an empty namespace stands for all of them."""
        other = copy.copy(self)
        other.namespace = namespace
        return other

    def flags(self, context_flag: str = "--context") -> list[str]:
        """What points kubectl or helm at the same place."""
        flags = {"--namespace": self.namespace, context_flag: self.context, "--kubeconfig": self.kubeconfig}
        return [f"{flag}={value}" for flag, value in flags.items() if value]

    def get(self, kind: str, name: str) -> Object | None:
        return self.read(self._path(kind, name))

    def find(self, kind: str, labels: str = "", fields: str = "") -> list[Object]:
        """Empty if the cluster has no such kind."""
        listing = self.read(self._path(kind), labelSelector=labels, fieldSelector=fields)
        return [item | {"kind": kind} for item in listing["items"]] if listing else []

    def read(self, path: str, **query: Any) -> Object | None:
        return json.loads(text) if (text := self._call("GET", path, query, absent=404)) else None

    def apply(self, wanted: Object) -> Object:
        path = self._path(wanted["kind"], wanted["metadata"]["name"])
        query = {"fieldManager": "labctl", "force": "true"}
        return dict(json.loads(self._call("PATCH", path, query, wanted, "application/apply-patch+yaml")))

    def create(self, wanted: Object) -> Object:
        query = {"fieldManager": "labctl", "fieldValidation": "Strict"}
        return dict(json.loads(self._call("POST", self._path(wanted["kind"]), query, wanted)))

    def patch(self, kind: str, name: str, change: Object, part: str = "") -> None:
        """An object that is gone needs no change."""
        self._call("PATCH", self._path(kind, name, part), {}, change, "application/merge-patch+json", absent=404)

    def delete(self, kind: str, name: str, grace_s: int | None = None) -> None:
        query = {"propagationPolicy": "Background", "gracePeriodSeconds": grace_s}
        self._call("DELETE", self._path(kind, name), query, absent=404)

    def log(self, pod: str, container: str, lines: int | None = None, previous: bool = False) -> str:
        """Empty if there is none to be had: a log explains a failure, and must not cause another."""
        query = {"container": container, "tailLines": lines, "previous": previous and "true"}
        try:
            return self._call("GET", self._path("Pod", pod, "log"), query)
        except ApiError:
            return ""

    def token(self, account: str, seconds: int) -> str:
        request = {"spec": {"expirationSeconds": seconds}}
        answer = self._call("POST", self._path("ServiceAccount", account, "token"), {}, request)
        return str(json.loads(answer)["status"]["token"])

    def _path(self, kind: str, name: str = "", part: str = "") -> str:
        version = _VERSIONS[kind]
        plural = re.sub(r"y$", "ie", re.sub(r"s$", "se", kind.lower())) + "s"
        scope = "" if _CLUSTER_WIDE.fullmatch(kind) or not self.namespace else f"namespaces/{self.namespace}"
        if name and not re.fullmatch(r"\w[\w.:-]*", name, re.ASCII):
            raise InputError(f"{name!r} cannot be the name of a {kind}")
        return "/" + "/".join(filter(None, ("api" if version == "v1" else "apis", version, scope, plural, name, part)))

    def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any],
        body: Object | None = None,
        content_type: str = "application/json",
        absent: int | None = None,
    ) -> str:
        request = self._client.param_serialize(
            method,
            path,
            query_params=[pair for pair in query.items() if pair[1]],
            header_params={"Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        host = self._client.configuration.host
        try:
            response = self._client.call_api(*request, _request_timeout=_TIMEOUTS_S)
            text: str = response.read().decode(errors="replace")
        except (urllib3.exceptions.HTTPError, kubernetes.client.ApiException) as error:
            reason = str(getattr(error, "reason", error)).rpartition(": ")[2]
            raise ApiError(f"cannot reach the cluster at {host}: {reason}", None) from error
        if response.status == absent:
            return ""
        if response.status >= 300:
            message = json.loads(text).get("message") if text.startswith("{") else text[:200]
            if response.status == 401:
                message = f"{message}; if this is a cloud's lab, `labctl up --stage terraform` renews its login"
            raise ApiError(f"the cluster at {host} answered {response.status}: {message}", response.status)
        return text


def name_of(found: Object) -> str:
    return str(found["metadata"]["name"])


def labels_of(found: Object) -> dict[str, str]:
    return dict(found["metadata"].get("labels") or {})


def annotations_of(found: Object) -> dict[str, str]:
    return dict(found["metadata"].get("annotations") or {})


def is_leaving(found: Object) -> bool:
    return "deletionTimestamp" in found["metadata"]


def owned_by(owner: Object) -> list[Object]:
    """The `ownerReferences` with which Kubernetes deletes an object along with `owner`."""
    kind = owner["kind"]
    return [{"apiVersion": _VERSIONS[kind], "kind": kind, "name": name_of(owner), "uid": owner["metadata"]["uid"]}]
