"""The real helm, fetching from a chart repository."""

import functools
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from labctl.core.errors import LabError
from labctl.kube.helm import Helm, archive_name
from tests.testbed import tools


def test_a_chart_is_pulled_once_from_a_repository(tmp_path, monkeypatch):
    folder, helm = tools.chart_mirror(tmp_path / "charts"), Helm(print)
    subprocess.run([tools.tool("helm"), "repo", "index", folder], check=True)
    monkeypatch.setenv("LABCTL_CACHE", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        pulled = helm.fetch("argo", url)
        server.shutdown()
    assert pulled.read_bytes() == (folder / archive_name("argo")).read_bytes()
    assert helm.fetch("argo", url) == pulled
    with pytest.raises(LabError, match="cannot fetch the chart vllm-stack"):
        helm.fetch("vllm", url)
