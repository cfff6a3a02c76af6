"""A lab in a cloud, whose cluster is the real node and whose NFS export is a folder on it."""

import pytest

from labctl.kube import health
from labctl.provision import cloud, installation, teardown
from tests.labs import SELECTEL, lab_of, stand_in_cloud


@pytest.mark.slow
def test_down_downloads_the_share_before_the_cloud_is_destroyed(node, tmp_path, monkeypatch):
    lab, lab_file = lab_of(SELECTEL, name="cloud"), stand_in_cloud(node, tmp_path, monkeypatch)
    (export := node.exports / "shares" / "one").mkdir(parents=True)
    installation.up(lab, lab_file, ["terraform", "base", "storage"], print, print)
    (export / "cloud" / "group" / "run").mkdir(parents=True)
    (export / "cloud" / "group" / "run" / "manifest.json").write_text("{}")
    teardown.down(lab, lab_file, tmp_path / "home", print, print)
    assert (tmp_path / "home" / "group" / "run" / "manifest.json").read_text() == "{}"
    assert not cloud.providers_in_use(lab_file.parent / ".labctl" / "lab")
    health.remove(node.kube, "Namespace", "cloud")  # A real cloud would have taken the cluster along.
