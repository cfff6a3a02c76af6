"""Port forwarding, with a script in place of kubectl."""

import os
from types import SimpleNamespace

import pytest

from labctl.core.errors import LabError
from labctl.lab.port_forward import forwarded


def test_it_yields_the_address_and_reports_why_kubectl_stopped(tmp_path, monkeypatch):
    script = 'echo "Warning: old version" >&2; echo "Forwarding from 127.0.0.1:4321 -> 80"; '
    script += 'until [ -e "$0.stop" ]; do sleep 0.01; done; echo "error: lost connection to pod" >&2'
    (kubectl := tmp_path / "kubectl").write_text(f"#!/bin/sh\n{script}\n")
    kubectl.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    addresses = forwarded(SimpleNamespace(say=print), SimpleNamespace(flags=list), "pod/a", None, 80)
    assert next(addresses) == "http://127.0.0.1:4321"
    (tmp_path / "kubectl.stop").touch()
    with pytest.raises(LabError, match="port forwarding to pod/a stopped: error: lost connection to pod"):
        next(addresses)
