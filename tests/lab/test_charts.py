"""The real charts, rendered with our values. Charts drop keys that they do not know, so each must be seen to act."""

import json
import re

import pytest

from labctl.kube.helm import Helm
from labctl.lab import charts
from tests.labs import EXISTING, GKE, SELECTEL, lab_of
from tests.testbed.tools import real_chart

MIRROR = "mirror.example.org/all"
KNOWN = {
    "monitoring": {},
    "gpu-operator": {
        "tolerations": [{"key": "team", "operator": "Exists"}],
        "has_nfd": False,
        "monitor_labels": {"release": "theirs"},
    },
    "argo": {"with_crds": True},
}


def rendered(component, values):
    found = Helm(print).render(real_chart(component), f"labctl-{component}", f"labctl-{component}", values, "1.34.3")
    return [item for each in found for item in each.get("items", [each])]


def objects(component, lab):
    return rendered(component, charts.values(lab, component, **KNOWN[component]))


def one(found, kind, name=""):
    (match,) = (each for each in found if each["kind"] == kind and each["metadata"]["name"].endswith(name))
    return match


def leaves(values, path=()):
    for key, value in values.items():
        yield from leaves(value, (*path, key)) if isinstance(value, dict) and value else [((*path, key), value)]


def changed(values, path):
    value = values[path[0]]
    if len(path) > 1:
        value = changed(value, path[1:])
    else:
        value = {bool: lambda: not value, int: lambda: value + 1, str: lambda: f"{value}1", list: list}[type(value)]()
    return values | {path[0]: value}


@pytest.mark.parametrize("component", KNOWN)
def test_every_key_takes_effect(component):
    values = charts.values(lab_of(GKE, mirrors={"images": MIRROR}), component, **KNOWN[component])
    base = rendered(component, values)
    assert base == rendered(component, values)
    assert [".".join(path) for path, _ in leaves(values) if rendered(component, changed(values, path)) == base] == []


@pytest.mark.parametrize("component", KNOWN)
def test_nothing_is_exposed_and_every_image_comes_from_the_mirror(component):
    found = [
        each for each in objects(component, lab_of(GKE, mirrors={"images": MIRROR})) if "Custom" not in each["kind"]
    ]
    assert {each["spec"].get("type", "ClusterIP") for each in found if each["kind"] == "Service"} <= {"ClusterIP"}
    assert not [
        each for each in found if each["kind"] == "Ingress" or each["metadata"].get("namespace") == "kube-system"
    ]
    images = re.findall(r'(?:"image": "|reloader=)([^"]*/[^"]*)"', json.dumps(found))
    assert images
    assert [image for image in images if not image.startswith(MIRROR)] == []


def test_argo_is_confined_and_needs_a_login():
    found = objects("argo", lab_of(EXISTING))
    assert not {"ClusterRole", "ClusterRoleBinding", "Job"} & {each["kind"] for each in found}
    arguments = one(found, "Deployment", "labctl-argo-server")["spec"]["template"]["spec"]["containers"][0]["args"]
    assert [each for each in arguments if "auth-mode" in each] == ["--auth-mode=client"]


def test_grafana_has_our_login_and_prometheus_sees_every_monitor():
    found = objects("monitoring", lab_of(EXISTING))
    assert "labctl-grafana-login" in json.dumps(one(found, "Deployment", "labctl-grafana"))
    assert one(found, "Service", "labctl-grafana")["spec"]["ports"][0]["port"] == 80
    prometheus = one(found, "Prometheus")["spec"]
    assert prometheus["serviceMonitorSelector"] == prometheus["podMonitorSelector"] == {}
    operator = one(found, "Deployment", "-operator")["spec"]["template"]["spec"]["containers"][0]["args"]
    assert "--namespaces=labctl-monitoring,labctl,labctl-gpu" in operator


@pytest.mark.parametrize(("fields", "drivers"), [(GKE, True), (SELECTEL, False), (EXISTING, False)])
def test_the_gpu_operator_brings_drivers_only_where_nodes_have_none(fields, drivers):
    policy = one(objects("gpu-operator", lab_of(fields)), "ClusterPolicy")["spec"]
    assert [policy[part]["enabled"] for part in ("driver", "toolkit", "devicePlugin")] == [drivers] * 3
    assert policy["dcgmExporter"]["env"] == [{"name": "DCGM_EXPORTER_INTERVAL", "value": "1000"}]
