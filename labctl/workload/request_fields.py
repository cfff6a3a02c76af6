"""The fields of a request that a row may carry beside its prompt, such as `tools` and `temperature`."""

import contextlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from labctl.core.errors import InputError
from labctl.files import rows

_Probability = Annotated[float, Meta(ge=0, le=1)]
_Object = dict[str, Any]
# The fields of the OpenAI API and of vLLM, with their types. Values from a CSV file are text and must be converted.
_TYPES: dict[str, Any] = {
    "temperature": Annotated[float, Meta(ge=0, le=2)],
    **dict.fromkeys(("top_p", "min_p"), _Probability),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "repetition_penalty"), float),
    **dict.fromkeys(("top_k", "seed", "top_logprobs", "min_tokens", "priority"), int),
    **dict.fromkeys(("parallel_tool_calls", "add_generation_prompt", "continue_final_message"), bool),
    **dict.fromkeys(("reasoning_effort", "guided_regex", "guided_grammar", "cache_salt"), str),
    **dict.fromkeys(("response_format", "logit_bias", "chat_template_kwargs", "structured_outputs"), _Object),
    **dict.fromkeys(("guided_json", "extra_body"), _Object),
    **dict.fromkeys(("tools", "functions"), list[_Object]),
    "tool_choice": str | _Object,
    "stop": str | list[str],
    "stop_token_ids": list[int],
    "guided_choice": list[str],
    "logprobs": bool | int,
    "n": int,
}
FIELDS = {rows.normalize_name(field): field for field in _TYPES}
# In a table these names usually mean something else. They are fields only beside `messages` or in a `body`.
ONLY_IN_REQUESTS = ("n", "priority", "logprobs", "functions")
# labctl sets these itself, and ignores them in a recorded request.
SET_BY_LABCTL = ("model", "stream", "streamoptions", "ignoreeos")


def read_fields(given: dict[str, Any], where: str) -> dict[str, Any]:
    """Checks and converts the known fields. Other fields are sent unchanged."""
    fields = {field: _converted(field, value, where) for field, value in given.items()}
    if extra := fields.pop("extra_body", None):
        fields |= {field: value for field, value in extra.items() if rows.normalize_name(field) not in SET_BY_LABCTL}
    if fields.pop("n", 1) != 1:
        raise InputError(f"{where} asks for several answers (n), but labctl reads one for each request; remove n")
    if tools := fields.pop("tools", None):
        # ShareGPT lists bare functions.
        fields["tools"] = [
            {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool for tool in tools
        ]
    return fields


def _converted(field: str, value: Any, where: str) -> Any:
    if field not in _TYPES:
        return value
    kind = _TYPES[field]
    if isinstance(value, str) and kind is not str:
        if value.lstrip().startswith(("[", "{")):
            # It may be a stop sequence. For any other field, the conversion below rejects it.
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                value = msgspec.json.decode(value)
        elif field not in ("stop", "tool_choice"):
            value = value.strip().replace(",", ".")
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{where}: {str(value)[:40]!r} cannot be sent as the request's {field} ({error}). "
            "Correct it, or rename the column if it means something else"
        ) from None
