"""Failures that only a cloud can cause, as its kubelet and autoscaler report them to a real API server."""

import pytest

from labctl.kube import health
from labctl.kube.client import name_of


@pytest.fixture
def pending(plane):
    kube = plane.kube
    spec = {"containers": [{"name": "main", "image": "a"}], "nodeSelector": {"there": "is-none"}}
    name = name_of(kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"generateName": "p-"}, "spec": spec}))
    yield plane.wait(lambda: health.condition(pod := kube.get("Pod", name), "PodScheduled") and pod)
    kube.delete("Pod", name)


def trouble(plane, pod, reason, message):
    about = {"kind": "Pod", "namespace": "default", "name": name_of(pod), "uid": pod["metadata"]["uid"]}
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"generateName": "e-"}, "involvedObject": about}
    plane.kube.create(event | {"reason": reason, "message": message})
    return health.of_pod(plane.kube, pod)


def test_no_quota_ends_the_wait_at_once(plane, pending):
    found = trouble(plane, pending, "FailedScaleUp", "GCE quota exceeded")
    assert (found.cause, found.final) == ("the cloud could not add a node: GCE quota exceeded", True)


@pytest.mark.parametrize(("reason", "final"), [("TriggeredScaleUp", False), ("NotTriggerScaleUp", True)])
def test_an_unscheduled_pod_waits_only_for_a_node_that_is_coming(plane, pending, monkeypatch, reason, final):
    monkeypatch.setattr(health, "age_s", lambda timestamp: 300)
    assert trouble(plane, pending, reason, "…").final == final


def test_a_quota_of_the_namespace_is_named(plane, monkeypatch):
    kube = plane.kube.within("limited")
    kube.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "limited"}})
    kube.create(
        {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": {"pods": "0"}}}
    )
    plane.wait(lambda: kube.get("ResourceQuota", "q")["status"] and kube.get("ServiceAccount", "default"))
    pod = {"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    spec = {"selector": {"matchLabels": {"a": "b"}}, "template": pod}
    kube.create({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "d"}, "spec": spec})
    monkeypatch.setattr(health, "age_s", lambda timestamp: 20)
    assert (
        "exceeded quota"
        in plane.wait(lambda: (t := health.of_workload(kube, kube.get("Deployment", "d"))).final and t).cause
    )
