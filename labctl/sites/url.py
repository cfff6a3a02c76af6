"""An endpoint that already runs."""

import contextlib
import dataclasses
import socket
import ssl
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from labctl.core.errors import InputError, LabError, explaining_os_errors
from labctl.engines import ENGINES
from labctl.serving.endpoint import Endpoint
from labctl.serving.server import Server
from labctl.sites import url_telemetry
from labctl.spec.target import EndpointOptions, EngineOptions
from labctl.workload.tokenizer import Tokenizer

_TIMEOUT_S = 10


class _ModelMeta(msgspec.Struct):
    n_ctx: int | None = None


class _ListedModel(msgspec.Struct):
    """An entry of /v1/models, with what vLLM and llama.cpp add to it."""

    id: str
    aliases: list[str] | None = None
    owned_by: str | None = None
    max_model_len: int | None = None
    meta: _ModelMeta | None = None


class _ModelList(msgspec.Struct):
    data: list[_ListedModel]


def endpoint_of(spec: EngineOptions, url: str, model: str, **connection: Any) -> Endpoint:
    return Endpoint(url, model, spec.request_kind, body=spec.body, **connection)


def look_up(endpoint: Endpoint) -> Server:
    """Asks the server which engine it is, and how long a context its model has."""
    with _explaining_errors(endpoint):
        with socket.create_connection((endpoint.host, endpoint.port), _TIMEOUT_S) as connection:
            endpoint = dataclasses.replace(endpoint, ip=connection.getpeername()[0])
        try:
            endpoint, listed = _find_model_list(endpoint)
        except TimeoutError:
            listed = []
    if not listed:
        for engine in ENGINES.values():
            if (api := engine.own_api()) and api.is_served_at(endpoint):
                return Server(dataclasses.replace(endpoint, api=api), engine.name)
    entry = next((entry for entry in listed if endpoint.model in (entry.id, *(entry.aliases or []))), None)
    if not entry:
        # llama.cpp answers to any name, which would put another model's figures under this one.
        # A gateway to several models may accept names that it does not list, and refuses unknown ones itself.
        if len(listed) == 1:
            raise InputError(f"{endpoint.origin} serves {listed[0].id}, not {endpoint.model}; pass that as --model")
        return Server(endpoint)
    names_engine = entry.owned_by in [each.name for each in ENGINES.values() if each.names_itself]
    return Server(
        endpoint,
        entry.owned_by if names_engine else None,
        entry.max_model_len or (entry.meta.n_ctx if entry.meta else None),
    )


def _find_model_list(endpoint: Endpoint) -> tuple[Endpoint, list[_ListedModel]]:
    """A bare host means its /v1, unless it lists its models only at the root. A server need not list them at all."""
    listed = _models_in(endpoint.fetch(endpoint.api_path("models"), _TIMEOUT_S)[1])
    if not listed and not endpoint.parts.path.rstrip("/"):
        root = endpoint.at_root()
        if listed := _models_in(root.page(root.api_path("models"), _TIMEOUT_S) or b""):
            return root, listed
    return endpoint, listed


def _models_in(page: bytes) -> list[_ListedModel]:
    try:
        return msgspec.json.decode(page, type=_ModelList).data
    except msgspec.DecodeError:
        return []


class UrlSite:
    revision: str | None = None
    fingerprint = ""
    on_cpu = False

    def __init__(self, spec: EndpointOptions, model: str) -> None:
        assert spec.url
        self.model = model
        ca_cert = str(spec.ca_cert) if spec.ca_cert else None
        self._server = server = look_up(
            endpoint_of(spec, spec.url, model, headers=spec.request_headers(), ca_cert=ca_cert)
        )
        if not server.endpoint.api.openai_compatible and spec.load_tool != "builtin":
            raise InputError(
                f"{server.endpoint.origin} is a {server.endpoint.api.name} server, which {spec.load_tool} cannot "
                "measure; pass --tool builtin"
            )
        if not (server.endpoint.api.openai_compatible or spec.request_kind.streams_text):
            raise InputError(
                f"{server.endpoint.origin} is a {server.endpoint.api.name} server, which labctl cannot measure with "
                f"--endpoint {spec.endpoint}; pass the address of an OpenAI-compatible server"
            )
        server.engine, server.external = spec.engine or server.engine, True
        if spec.records_telemetry:
            url_telemetry.describe(server, spec.metrics_url)
        self.context_tokens = server.context_tokens
        self.tokenizer = Tokenizer.named(spec.tokenizer) if spec.tokenizer else None

    def gpus_for(self, settings: Mapping[str, Any]) -> int:
        return 1

    @contextlib.contextmanager
    def serving(self, request_tokens: int, logs: Path, settings: Mapping[str, Any]) -> Iterator[Server]:
        yield self._server


@contextlib.contextmanager
def _explaining_errors(endpoint: Endpoint) -> Iterator[None]:
    with explaining_os_errors(f"--ca-cert: cannot read certificates from {endpoint.ca_cert}"):
        endpoint.tls()
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        raise LabError(
            f"cannot verify the certificate of {endpoint.origin}: {error.verify_message}; "
            "if a private authority signed it, pass the authority's certificate as --ca-cert"
        ) from error
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise LabError(
            f"cannot reach {endpoint.origin}: {reason}; check the address, http or https, and that the server runs"
        ) from error
