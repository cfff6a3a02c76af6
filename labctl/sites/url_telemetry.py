"""Finds the metrics and the version of an engine that already runs. Only hosts that the user named are asked."""

import dataclasses
import re

from labctl.core.request_kinds import without_route
from labctl.serving import engine_version, monitoring
from labctl.serving.endpoint import Endpoint
from labctl.serving.monitoring import MetricsPage
from labctl.serving.server import Server


def describe(server: Server, metrics_url: str | None) -> None:
    endpoint = server.endpoint
    if not endpoint.api.openai_compatible and not metrics_url:
        server.notes.append(f"{monitoring.NO_ENGINE_METRICS}: labctl does not read {endpoint.api.name}'s.")
        return
    own = _find_page(endpoint)
    page = _named_page(metrics_url, endpoint) if metrics_url else own
    server.engine = server.engine or page.engine
    if own.is_router:
        _add_version(server, "vllm", endpoint, name="vllm-router")
    # A router also lists its models as vLLM's and has a /version, but it leaves out their context length.
    elif server.engine != "vllm" or own.engine or server.context_tokens:
        _identify(server)
    if metrics_url and page.engine and _version_name(page.engine) not in server.versions:
        _add_version(server, page.engine, page.endpoint)
    # A router's page is not read again: the router stops all streams for 0.1 s whenever it is asked for it.
    monitoring.add_engines(server, [page])
    if own.is_router and page.engine:
        server.notes.append("The engine metrics are those at --metrics-url, and leave out the router's other replicas.")


def _root(endpoint: Endpoint) -> str:
    """The URL's path up to where the engine's own routes begin."""
    return re.sub(r"(/v\d\w*(/openai)?)?(/metrics)?$", "", without_route(endpoint.parts.path.rstrip("/")))


def _find_page(endpoint: Endpoint) -> MetricsPage:
    usual = MetricsPage.fetch(endpoint, f"{_root(endpoint)}/metrics")
    if usual.engine or usual.is_router:
        return usual
    of_nim = MetricsPage.fetch(endpoint, f"{_root(endpoint)}/v1/metrics")
    return of_nim if of_nim.engine else usual


def _named_page(url: str, endpoint: Endpoint) -> MetricsPage:
    other = Endpoint(url, endpoint.model, ca_cert=endpoint.ca_cert)
    if other.origin == endpoint.origin:  # The key goes to no other host.
        other = dataclasses.replace(other, headers=endpoint.headers)
    query = f"?{other.parts.query}" if other.parts.query else ""
    return MetricsPage.fetch(other, (other.parts.path.rstrip("/") or "/metrics") + query)


def _identify(server: Server) -> None:
    """TGI and NIM do not name themselves in their lists of models, and NIM 2 has the metrics of the vLLM inside it."""
    candidates = {None: ["nim", "tgi"], "vllm": ["vllm", "nim"]}.get(server.engine) or [str(server.engine)]
    for engine in candidates:
        if _add_version(server, engine, server.endpoint):
            server.engine = server.engine or engine


def _add_version(server: Server, engine: str, endpoint: Endpoint, name: str | None = None) -> bool:
    if version := engine_version.read(engine, endpoint, _root(endpoint)):
        server.versions[name or _version_name(engine)] = version
    return bool(version)


def _version_name(engine: str) -> str:
    return "llama.cpp" if engine == "llamacpp" else engine
