"""The Kubernetes API, in plain dictionaries, for one named context and one namespace."""

import contextlib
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

# A kind alone is ambiguous: other projects also define a ClusterPolicy or a NetworkPolicy.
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
_API_VERSIONS = {kind: version for version, kinds in _GROUPS.items() for kind in kinds.split()}
_TIMEOUTS_S = (10, 60)


class ApiError(LabError):
    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        # None if the server was not reached.
        self.status = status

    @property
    def transient(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status is None or self.status == 429 or self.status >= 500


class _NotFoundError(ApiError):
    """The object, or its whole kind, does not exist."""


def _group_path(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"


def contexts(kubeconfig: Path | None) -> list[str]:
    try:
        merged = kubernetes.config.kube_config.KubeConfigMerger(_paths(kubeconfig)).config
        return [context["name"] for context in merged["contexts"]] if merged is not None else []
    except Exception as error:  # A damaged file can raise anything, and the message may quote a credential.
        raise InputError(f"cannot read the kubeconfig {_paths(kubeconfig)} ({type(error).__name__})") from None


def _paths(kubeconfig: Path | None) -> str:
    return str(kubeconfig or os.environ.get("KUBECONFIG") or Path("~/.kube/config").expanduser())


class Kube:
    """Without a `context` it uses the pod's service account. The kubeconfig's current context is never used."""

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
        # The results of discovery, by API version and kind. The copies that `within` makes share them.
        self._resources: dict[tuple[str, str], Object] = {}

    def within(self, namespace: str) -> Self:
        """A client for another namespace of the same cluster. An empty name means all namespaces."""
        other = copy.copy(self)
        other.namespace = namespace
        return other

    def flags(self, context_flag: str = "--context") -> list[str]:
        """The options that make kubectl or helm use the same cluster and namespace."""
        flags = {"--namespace": self.namespace, context_flag: self.context, "--kubeconfig": self.kubeconfig}
        return [f"{flag}={value}" for flag, value in flags.items() if value]

    def get(self, kind: str, name: str) -> Object | None:
        with contextlib.suppress(_NotFoundError):
            return self.read(self._path(kind, name))
        return None

    def find(self, kind: str, labels: str = "", fields: str = "") -> list[Object]:
        """The objects that match these selectors. Empty if the cluster does not serve the kind."""
        with contextlib.suppress(_NotFoundError):
            listing = self._call("GET", self._path(kind), {"labelSelector": labels, "fieldSelector": fields})
            return [item | {"kind": kind} for item in json.loads(listing)["items"]]
        return []

    def read(self, path: str, **query: Any) -> Object | None:
        with contextlib.suppress(_NotFoundError):
            return dict(json.loads(self._call("GET", path, query)))
        return None

    def apply(self, obj: Object) -> Object:
        path = self._path(obj["kind"], obj["metadata"]["name"])
        query = {"fieldManager": "labctl", "force": "true"}
        return dict(json.loads(self._call("PATCH", path, query, obj, "application/apply-patch+yaml")))

    def create(self, obj: Object) -> Object:
        query = {"fieldManager": "labctl", "fieldValidation": "Strict"}
        return dict(json.loads(self._call("POST", self._path(obj["kind"]), query, obj)))

    def patch(self, kind: str, name: str, change: Object, subresource: str = "") -> None:
        """Does nothing if the object no longer exists."""
        with contextlib.suppress(_NotFoundError):
            self._call("PATCH", self._path(kind, name, subresource), {}, change, "application/merge-patch+json")

    def delete(self, kind: str, name: str, grace_s: int | None = None) -> None:
        query = {"propagationPolicy": "Background", "gracePeriodSeconds": grace_s}
        with contextlib.suppress(_NotFoundError):
            self._call("DELETE", self._path(kind, name), query)

    def log(self, pod: str, container: str, lines: int | None = None, previous: bool = False) -> str:
        """Empty if the log cannot be read: it is read to explain a failure, and must not cause another."""
        query = {"container": container, "tailLines": lines, "previous": previous and "true"}
        try:
            return self._call("GET", self._path("Pod", pod, "log"), query)
        except ApiError:
            return ""

    def token(self, account: str, seconds: int) -> str:
        request = {"spec": {"expirationSeconds": seconds}}
        answer = self._call("POST", self._path("ServiceAccount", account, "token"), {}, request)
        return str(json.loads(answer)["status"]["token"])

    def discover(self, api_version: str, kind: str) -> Object | None:
        """The API server's description of a kind, or None if the cluster does not serve it.

        Every account may read discovery. It costs one request for each API group, and one more for each use of an
        absent kind, because its CRD may have been installed since. The client's DynamicClient is not used: it reloads
        all groups after a miss, has no timeout, and keeps its cache in a shared temporary file.
        """
        if (api_version, kind) not in self._resources:
            for resource in (self.read(_group_path(api_version)) or {}).get("resources") or []:
                if "/" not in resource["name"]:  # Subresources, such as pods/log, have their parent's kind.
                    self._resources[api_version, resource["kind"]] = resource
        return self._resources.get((api_version, kind))

    def _path(self, kind: str, name: str = "", subresource: str = "") -> str:
        if name and not re.fullmatch(r"\w[\w.:-]*", name, re.ASCII):
            raise InputError(f"{name!r} is not a valid name for a {kind}")
        api_version = _API_VERSIONS[kind]
        if not (resource := self.discover(api_version, kind)):
            raise _NotFoundError(f"the cluster has no resource type {kind} ({api_version}); run `labctl up`", 404)
        scope = f"namespaces/{self.namespace}" if resource["namespaced"] and self.namespace else ""
        return "/".join(filter(None, (_group_path(api_version), scope, resource["name"], name, subresource)))

    def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any],
        body: Object | None = None,
        content_type: str = "application/json",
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
        if response.status >= 300:
            message = json.loads(text).get("message") if text.startswith("{") else text[:200]
            if response.status == 401:
                message = f"{message}; for a cloud lab, run `labctl up --stage terraform` to renew the credentials"
            error_class = _NotFoundError if response.status == 404 else ApiError
            raise error_class(f"the cluster at {host} answered {response.status}: {message}", response.status)
        return text


def name_of(obj: Object) -> str:
    return str(obj["metadata"]["name"])


def labels_of(obj: Object) -> dict[str, str]:
    return dict(obj["metadata"].get("labels") or {})


def annotations_of(obj: Object) -> dict[str, str]:
    return dict(obj["metadata"].get("annotations") or {})


def is_terminating(obj: Object) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def owned_by(owner: Object) -> list[Object]:
    """The `ownerReferences` that make Kubernetes delete an object when `owner` is deleted."""
    kind = owner["kind"]
    return [{"apiVersion": _API_VERSIONS[kind], "kind": kind, "name": name_of(owner), "uid": owner["metadata"]["uid"]}]
