"""Requests whose answer must have a certain form: a call of one of their tools, or JSON that matches a schema."""

import contextlib
from collections.abc import Mapping
from typing import Any


def is_structured(fields: Mapping[str, Any]) -> bool:
    """Such an answer cannot go on after its end, so its length is not forced."""
    return offers_tools(fields) or answer_schema(fields) is not None


def offers_tools(fields: Mapping[str, Any]) -> bool:
    return bool(fields.get("tools")) and fields.get("tool_choice") != "none"


def answer_schema(fields: Mapping[str, Any]) -> Any:
    """The JSON schema that the text of the answer must match, in OpenAI's field or in vLLM's. None if there is none."""
    match fields:
        case {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}:
            return schema
        case {"response_format": {"type": "json_object"}} | {"structured_outputs": {"json_object": True}}:
            return {"type": "object"}
        case {"structured_outputs": {"json": schema}} | {"guided_json": schema}:
            return schema
    return None


def tool_schemas(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The JSON schema of each tool's arguments, by the tool's name."""
    schemas = {}
    for tool in fields["tools"] if isinstance(fields.get("tools"), list) else ():
        match tool:
            case {"function": {"name": str(name)} as function}:
                schemas[name] = function.get("parameters") or {}
    return schemas


def join_tool_calls(pieces: list[Any]) -> list[dict[str, Any]]:
    """Joins the streamed pieces. Some servers give every call index 0, or none, so a new id also begins a call."""
    import json  # The help imports this module.

    calls: list[dict[str, Any]] = []
    latest: dict[str, tuple[Any, dict[str, Any]]] = {}
    for piece in pieces:
        if not (isinstance(piece, dict) and isinstance(function := piece.get("function") or {}, dict)):
            continue
        index, name = str(piece.get("index")), function.get("name")
        if index not in latest or (
            name and latest[index][1]["name"] and piece.get("id") not in (None, "", latest[index][0])
        ):
            calls.append({"name": "", "arguments": ""})
            latest[index] = piece.get("id"), calls[-1]
        call, arguments = latest[index][1], function.get("arguments")
        if name and name != call["name"]:  # Some servers repeat the name in each piece.
            call["name"] += str(name)
        if arguments is not None:
            call["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments)
    for call in calls:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(call["arguments"] or "{}"), dict):
                call["arguments"] = parsed
    return calls
