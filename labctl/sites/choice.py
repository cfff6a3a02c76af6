"""Chooses the site for a study that runs from this machine: an endpoint, or a local engine."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from labctl.core import notation
from labctl.core.errors import InputError, LabError
from labctl.serving.server import Site
from labctl.sites.url import UrlSite
from labctl.spec.target import EndpointOptions, EngineOptions

if TYPE_CHECKING:
    from labctl.models import hub


def site_for(spec: EngineOptions, model: str, say: Callable[[str], None]) -> Site:
    if isinstance(spec, EndpointOptions) and spec.url:
        return UrlSite(spec, model)
    from labctl.engines.llamacpp import gguf_weights
    from labctl.models import lora

    found = lora.resolve(model, spec.adapter, gguf_weights.source_of)
    if engine_of(spec, found.adapter) == "triton":
        from labctl.sites.local_triton import TritonSite

        return TritonSite(spec, model, found, say)
    from labctl.sites.local_llamacpp import LlamaCppSite

    return LlamaCppSite(spec, model, found, say)


def engine_of(spec: EngineOptions, adapter: "hub.Source | None") -> str:
    """The engine that serves a model on this machine. Only Triton loads an adapter in PEFT's format."""
    from labctl.models import lora

    needs_peft = bool(adapter and lora.CONFIG in adapter.files)
    if needs_peft and spec.engine == "llamacpp":
        raise InputError("llama.cpp takes only a GGUF adapter; pass --engine triton")
    engine = spec.engine or ("triton" if needs_peft else "llamacpp")
    if engine == "triton" and spec.load_tool != "builtin":
        raise InputError(f"{spec.load_tool} cannot send its requests to this Triton model; pass --tool builtin")
    return engine


def describe_local_server(spec: EngineOptions, model: str) -> str:
    """For --dry-run: the engine that the run would choose, once that engine has accepted the settings."""
    from labctl.engines.llamacpp import gguf_weights
    from labctl.engines.llamacpp.llamacpp_server import Settings
    from labctl.engines.triton import triton_server
    from labctl.models import lora

    try:
        source = gguf_weights.source_of(spec.adapter or model)
    except LabError:
        if not spec.engine:
            # Settings that only Triton has would be right for an adapter.
            only_triton = triton_server.Settings.model_fields.keys() - Settings.model_fields
            (triton_server.Settings if {*map(notation.key, spec.set)} & only_triton else Settings).parse(spec.set)
            return "llama.cpp on this machine, or Triton for a PEFT adapter (the model's files could not be listed)"
        source = None
    adapter = source if source and (spec.adapter or lora.is_adapter(source)) else None
    engine = triton_server.Settings if engine_of(spec, adapter) == "triton" else Settings
    engine.parse(spec.set)
    return f"{engine.engine} on this machine"
