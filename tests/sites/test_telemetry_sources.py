"""Finding an engine's metrics and version, and saying why readings are missing."""

import socket

import pynvml
import pytest

from labctl.core.records import Record
from labctl.core.results import Load
from labctl.engines.launcher import DeviceUse
from labctl.measure.point_telemetry import add_telemetry
from labctl.metrics import point_summary
from labctl.metrics.columns import RecordColumns
from labctl.metrics.telemetry import TelemetrySample
from labctl.serving.endpoint import Endpoint
from labctl.serving.server import Server
from labctl.sites import monitoring
from labctl.sites.local import describe_machine
from labctl.sites.url import UrlSite
from labctl.studies.bench import Bench
from labctl.system import nvml
from tests.serving import pages
from tests.serving.pages import models, serving

VLLM = {"/v1/models": models(owned_by="vllm", max_model_len=2048), "/metrics": pages.VLLM}
VLLM["/version"] = {"version": "0.33.0"}
ROUTER = {"/v1/models": models(owned_by="vllm"), "/metrics": pages.ROUTER, "/version": {"version": "0.1.12"}}
TGI_INFO = {"router": "text-generation-router", "version": "3.3.6"}


def server_at(url, **options):
    with UrlSite(Bench(model=["m"], url=url, concurrency=[1], **options), "m").serving(0, None, {}) as server:
        return server


def running(server):
    return [source().get("requests_running") for source in server.telemetry]


def warnings_of_a_point(server, samples=()):
    columns = RecordColumns([Record(start_s=0, first_s=1, last_s=2, end_s=2, output_tokens=2)])
    return add_telemetry(point_summary.summarise(columns, Load(concurrency=1)), columns, server, list(samples)).warnings


@pytest.fixture
def server():
    return Server(Endpoint("http://engine", "m"))


@pytest.mark.parametrize(
    ("site", "engine", "versions", "requests"),
    [
        (VLLM, "vllm", {"vllm": "0.33.0"}, 5),
        (
            {"/v1/models": models(owned_by="sglang"), "/metrics": pages.SGLANG, "/server_info": {"version": "1.0.1"}},
            "sglang",
            {"sglang": "1.0.1"},
            2,
        ),
        ({"/metrics": pages.SGLANG, "/get_server_info": {"version": "0.4.6"}}, "sglang", {"sglang": "0.4.6"}, 2),
        ({"/metrics": pages.LLAMACPP, "/props": {"build_info": "b9222"}}, "llamacpp", {"llama.cpp": "b9222"}, 2),
        ({"/v1/models": models(owned_by="m"), "/metrics": pages.TGI, "/info": TGI_INFO}, "tgi", {"tgi": "3.3.6"}, 2),
        ({"/metrics": "", "/info": TGI_INFO}, "tgi", {"tgi": "3.3.6"}, None),
        ({"/v1/metrics": pages.NIM, "/v1/version": {"release": "1.8.0"}}, "nim", {"nim": "1.8.0"}, 2),
        ({"/v1/metrics": pages.VLLM, "/v1/version": {"release": "2.1.6"}}, "vllm", {"nim": "2.1.6"}, 5),
    ],
)
def test_an_engine_is_recognised_and_read(site, engine, versions, requests):
    with serving(site) as http:
        found = server_at(http.url)
        assert (found.engine, found.versions, running(found), found.notes) == (engine, versions, [requests], [])


@pytest.mark.parametrize("path", ["/team/v1", "/team/v1/", "/team/v1/chat/completions"])
def test_metrics_and_version_are_found_under_a_proxys_prefix(path):
    with serving({f"/team{name}": page for name, page in VLLM.items()}) as http:
        found = server_at(http.url + path)
        assert (found.versions, running(found)) == ({"vllm": "0.33.0"}, [5])


def test_a_routers_gauges_and_version_are_not_taken_for_the_engines():
    with serving(ROUTER) as router:
        found = server_at(router.url)
    assert (found.versions, running(found)) == ({"vllm-router": "0.1.12"}, [])
    (note,) = found.notes
    assert "belongs to a router" in note and "--metrics-url" in note


def test_the_version_of_a_router_that_hides_its_metrics_is_not_taken_for_vllms():
    with serving(ROUTER | {"/metrics": 403}) as router:
        assert server_at(router.url).versions == {}


def test_through_a_router_the_named_engine_is_read_and_gets_no_key(monkeypatch):
    monkeypatch.setenv("LABCTL_API_KEY", "secret-key")
    with serving(ROUTER) as router, serving(VLLM) as engine:
        found = server_at(router.url, metrics_url=f"{engine.url}/metrics")
        assert (found.versions, running(found)) == ({"vllm-router": "0.1.12", "vllm": "0.33.0"}, [5])
    assert {key for _, key in engine.asked} == {None}
    assert "leave out the router's other replicas" in found.notes[0]


@pytest.mark.parametrize(
    ("site", "said"),
    [
        ({"/v1/models": models(owned_by="sglang")}, "/metrics answered HTTP 404; start SGLang with --enable-metrics"),
        ({"/v1/models": models(owned_by="llamacpp"), "/metrics": 501}, "start llama-server with --metrics"),
        (VLLM | {"/metrics": "process_open_fds 3\n"}, "without --disable-log-stats"),
        (VLLM | {"/metrics": 401}, "answered HTTP 401; pass --metrics-url"),
        ({"/metrics": "<html>", "/info": {"version": "1"}}, "has no engine metrics that labctl knows"),
    ],
)
def test_a_page_without_metrics_is_explained_once_and_not_asked_for_again(site, said):
    with serving(site) as http:
        found = server_at(http.url)
    (note,) = found.notes
    assert said in note
    assert (running(found), warnings_of_a_point(found), "tgi" in found.versions) == ([], [], False)


def test_metrics_that_go_missing_later_are_explained_at_the_first_such_point():
    site = dict(VLLM)
    with serving(site) as http:
        found = server_at(http.url, metrics_url=f"{http.url}/metrics?token=secret")
        assert warnings_of_a_point(found, [TelemetrySample(0, "requests_running", 1)]) == []
        site["/metrics"] = 503
        (warning,) = warnings_of_a_point(found)
        assert warning.startswith(f"no engine metrics: {http.url}/metrics answered HTTP 503")
        assert warnings_of_a_point(found) == []


def test_a_lab_without_prometheus_says_so(server):
    monitoring.add_dcgm(server, None, "e-1")
    assert ("the lab has no Prometheus" in server.notes[0], warnings_of_a_point(server)) == (True, [])


def test_a_prometheus_that_does_not_answer_is_named(server):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        monitoring.add_dcgm(server, url, "e-1")
    assert f"cannot query Prometheus at {url} (Connection refused)" in server.notes[0]


@pytest.mark.parametrize(
    ("matches", "said"),
    [
        (lambda query: "DCGM" not in query, "Prometheus has no DCGM metrics"),
        (lambda query: "e-1" not in query, "no DCGM metric names the engine's pod"),
        (lambda query: "timestamp" not in query, "samples were over 3 s old"),
    ],
)
def test_missing_dcgm_readings_are_explained(server, matches, said):
    def answer(query):
        return {"data": {"result": [{"metric": {}, "value": [0, "1"]}] if matches(query) else []}}

    with serving({"/api/v1/query": answer}) as prometheus:
        monitoring.add_dcgm(server, prometheus.url, "e-1")
        (warning,) = warnings_of_a_point(server)
    assert (said in warning, server.notes) == (True, [])


def test_a_point_too_short_for_a_slow_exporter_says_so(server):
    server.gpu_readings_lag_s = 30
    assert "shorter than dcgm_interval" in warnings_of_a_point(server, [TelemetrySample(1, "gpu_use", 0.5)])[0]


def failing(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


def test_a_gpu_that_nvml_cannot_read_says_so(server, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", failing(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    describe_machine(server, DeviceUse([("Radeon", 1024)]))
    assert "NVML Shared Library Not Found" in server.notes[0]


def test_a_gpu_that_reports_no_power_says_so(server, monkeypatch):
    monkeypatch.setattr(nvml, "driver_version", lambda: "580")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", failing(pynvml.NVML_ERROR_NOT_SUPPORTED))
    describe_machine(server, DeviceUse([("GeForce", 1024)], handles=[0]))
    assert "Not Supported" in warnings_of_a_point(server, [TelemetrySample(1, "gpu_use", 0.5)])[0]
