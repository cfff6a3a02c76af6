"""Chooses the site for a study that runs from this machine: an endpoint, or a local engine."""

from collections.abc import Callable

from labctl.serving.server import Site
from labctl.sites.url import UrlSite
from labctl.spec.target import EndpointOptions, EngineOptions


def site_for(spec: EngineOptions, model: str, say: Callable[[str], None]) -> Site:
    if isinstance(spec, EndpointOptions) and spec.url:
        return UrlSite(spec, model)
    from labctl.sites.local import LocalSite  # A run against --url must not wait for its imports.

    return LocalSite(spec, model, say)
