"""The routes and fields of labctl's model on Triton, which is served by Triton's generate extension."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from labctl.core.messages import Message
from labctl.core.notation import short_name
from labctl.serving.endpoint import Endpoint, ServerApi


def triton_name(model: str) -> str:
    """The model's name on Triton, which is also the name of its folder."""
    return re.sub(r"[^\w.-]+", "-", short_name(model), flags=re.ASCII).strip(".") or "model"


class TritonApi(ServerApi):
    name = "Triton"
    openai_compatible = False

    def path(self, endpoint: Endpoint) -> str:
        return _model_path(endpoint, "generate_stream")

    def request_fields(self, endpoint: Endpoint, messages: Sequence[Message], output_tokens: int) -> dict[str, Any]:
        prompt = endpoint.kind.prompt(messages)
        text = prompt if isinstance(prompt, str) else msgspec.json.encode(prompt).decode()
        return {"text_input": text, "max_new_tokens": output_tokens}

    def shared_fields(self, endpoint: Endpoint) -> dict[str, Any]:
        return {"stream": True}

    def is_served_at(self, endpoint: Endpoint) -> bool:
        return endpoint.responds_at(_model_path(endpoint, "ready")) and endpoint.responds_at("/v2/health/live")


def _model_path(endpoint: Endpoint, route: str) -> str:
    base = endpoint.parts.path.partition("/v2")[0].rstrip("/")
    return f"{base}/v2/models/{triton_name(endpoint.model)}/{route}"
