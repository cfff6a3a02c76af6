"""Checks whether an answer has the form that its request asked for. It runs in the parent, and so delays no request."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import msgspec

from labctl.core.errors import InputError
from labctl.core.structured_output import answer_schema, join_tool_calls, offers_tools, tool_schemas
from labctl.measure.loadgen.exchange import StructuredAnswer


def check_schemas(fields: Mapping[str, Any], where: str) -> None:
    """Raises InputError if the request holds a schema by which no answer could be checked."""
    for schema in (answer_schema(fields), *tool_schemas(fields).values()):
        try:
            if schema is not None:
                _validator(json.dumps(schema))
        except ValueError as error:
            raise InputError(f"{where} has a JSON schema that is not valid: {error}; correct it") from None


def outcome_of(answer: StructuredAnswer, fields: Mapping[str, Any], finish_reason: str | None) -> str:
    """One of the outcomes that docs/metrics.md lists."""
    outcome = _outcome(answer, fields)
    return "cut" if outcome != "valid" and finish_reason == "length" else outcome


def _outcome(answer: StructuredAnswer, fields: Mapping[str, Any]) -> str:
    if calls := join_tool_calls(answer.tool_calls):
        outcomes = (_outcome_of_call(call["name"], call["arguments"], fields) for call in calls)
        return next((each for each in outcomes if each != "valid"), "valid")
    if offers_tools(fields) and fields.get("tool_choice") not in (None, "auto"):
        return "missing_call"
    if (schema := answer_schema(fields)) is None:
        return "no_call"
    try:
        return _outcome_of_json(msgspec.json.decode(answer.text), schema)
    except (ValueError, RecursionError):
        return "not_json"


def _outcome_of_call(name: str, arguments: Any, fields: Mapping[str, Any]) -> str:
    schemas = tool_schemas(fields)
    match fields.get("tool_choice"):
        case {"function": {"name": chosen}} if chosen != name:
            return "wrong_tool"
    if name not in schemas:
        return "wrong_tool"
    return _outcome_of_json(arguments, schemas[name]) if isinstance(arguments, dict) else "not_json"


def _outcome_of_json(value: Any, schema: Any) -> str:
    from referencing.exceptions import Unresolvable

    try:
        return "valid" if _validator(json.dumps(schema)).is_valid(value) else "schema_mismatch"
    except Unresolvable as error:
        raise InputError(f"a JSON schema refers to {error.ref}, which is not part of it; put that in $defs") from None


@functools.lru_cache(maxsize=1024)
def _validator(schema_json: str) -> Any:
    """Raises ValueError if the schema is not valid. vLLM also takes a schema as a string of JSON."""
    import jsonschema
    import referencing

    if isinstance(schema := json.loads(schema_json), str):
        schema = json.loads(schema)
    if not isinstance(schema, dict | bool):
        raise ValueError("it must be an object")
    validator = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(error.message[:200]) from None
    # With the default registry, a $ref to a URL would be downloaded.
    return validator(schema, registry=referencing.Registry())
