"""Finds the metrics and the version of an engine that already runs. Only hosts that the user named are asked."""

import dataclasses
import re

from labctl.core.request_kinds import without_route
from labctl.engines import ENGINES
from labctl.engines.engine import Engine
from labctl.serving.endpoint import Endpoint
from labctl.serving.server import Server
from labctl.sites import monitoring
from labctl.sites.monitoring import MetricsPage


def describe(server: Server, metrics_url: str | None) -> None:
    endpoint = server.endpoint
    if not endpoint.api.openai_compatible and not metrics_url:
        server.notes.append(f"{monitoring.NO_ENGINE_METRICS}: labctl does not read {endpoint.api.name}'s.")
        return
    own = _find_page(endpoint)
    page = _named_page(metrics_url, endpoint) if metrics_url else own
    engine = ENGINES.get(server.engine or "") or page.engine
    server.engine = engine.name if engine else None
    if own.router_of:
        _add_version(server, own.router_of, endpoint, key=f"{own.router_of.name}-router")
    # A router that hides its metrics looks like its engine and has a version too, but lists no context length.
    elif not (engine and engine.has_router) or own.engine or server.context_tokens:
        _identify(server, engine)
    if metrics_url and page.engine and page.engine.version_key not in server.versions:
        _add_version(server, page.engine, page.endpoint)
    # A router's page is not read again, because the router pauses all streams for 0.1 s to write it.
    monitoring.add_engine_metrics(server, [page])
    if own.router_of and page.engine:
        server.notes.append("The engine metrics are those at --metrics-url, and leave out the router's other replicas.")


def _root(endpoint: Endpoint) -> str:
    """The URL's path up to where the engine's own routes begin."""
    return re.sub(r"(/v\d\w*(/openai)?)?(/metrics)?$", "", without_route(endpoint.parts.path.rstrip("/")))


def _find_page(endpoint: Endpoint) -> MetricsPage:
    """The first page that an engine or a router wrote. If there is none, the one at the most common path."""
    pages = []
    for path in dict.fromkeys(engine.metrics_path for engine in ENGINES.values()):
        pages.append(page := MetricsPage.fetch(endpoint, _root(endpoint) + path))
        if page.engine or page.router_of:
            return page
    return pages[0]


def _named_page(url: str, endpoint: Endpoint) -> MetricsPage:
    other = Endpoint(url, endpoint.model, ca_cert=endpoint.ca_cert)
    if other.origin == endpoint.origin:  # The API key is sent to no other host.
        other = dataclasses.replace(other, headers=endpoint.headers)
    query = f"?{other.parts.query}" if other.parts.query else ""
    return MetricsPage.fetch(other, (other.parts.path.rstrip("/") or "/metrics") + query)


def _identify(server: Server, known: Engine | None) -> None:
    """Asks for the version of the known engine and of any that may wrap it, or else of those that hide their name."""
    if known:
        candidates = [known, *(each for each in ENGINES.values() if each.wraps is type(known))]
    else:
        candidates = [each for each in ENGINES.values() if each.speaks_openai and not each.names_itself]
    for engine in candidates:
        if _add_version(server, engine, server.endpoint):
            server.engine = server.engine or engine.name


def _add_version(server: Server, engine: Engine, endpoint: Endpoint, key: str | None = None) -> bool:
    if version := engine.read_version(endpoint, _root(endpoint)):
        server.versions[key or engine.version_key] = version
    return bool(version)
