"""Asks the real vLLM about its settings. It runs in vLLM's own Python, and imports nothing of labctl.

    vllm_parser.py flags    prints the flags of `vllm serve`, as labctl/engines/vllm/vllm_flags.json holds them
    vllm_parser.py check    reads a JSON list of argument lists, and prints vLLM's refusal of each, or null
    vllm_parser.py parse    does the same with the argument parser alone

`python -m tests.testbed.vllm_flags` runs the first, and updates that file.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import json
import sys
import typing

# vLLM logs to standard output, which is for the answer alone.
ANSWER, sys.stdout = sys.stdout, sys.stderr

import pydantic  # noqa: E402
import vllm  # noqa: E402
from vllm import config  # noqa: E402
from vllm.config.cache import KV_CACHE_DTYPES  # noqa: E402
from vllm.engine.arg_utils import AsyncEngineArgs, get_type_hints  # noqa: E402
from vllm.entrypoints.cli.serve import ServeSubcommand  # noqa: E402
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS  # noqa: E402
from vllm.usage.usage_lib import UsageContext  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402
from vllm.v1.attention.backends.registry import AttentionBackendEnum  # noqa: E402

# A flag's type is a function, so what it takes is found by calling it with one value of each kind.
SAMPLES = {"integer": "2", "number": "0.5", "size": "2k", "object": "{}", "json": "[]", "text": "a", "none": "None"}
# The classes whose fields are flags of the same names, with bounds that are checked after parsing.
BOUNDED = (config.ModelConfig, config.CacheConfig, config.SchedulerConfig, config.ParallelConfig, config.LoRAConfig)
# Choices that are checked only after parsing, or that depend on the platform.
LATER_CHOICES = {
    "quantization": [*QUANTIZATION_METHODS, None],
    "kv_cache_dtype": KV_CACHE_DTYPES,
    "attention_backend": [*AttentionBackendEnum.__members__, "auto", None],
    "mm_processor_device": ["auto", "cpu", "cuda"],
}
ANY_CASE = ("quantization", "attention_backend")


def serve_parser():
    return ServeSubcommand().subparser_init(FlexibleArgumentParser(prog="vllm").add_subparsers())


def takes(convert, text):
    try:
        convert(text)
    except Exception:
        return False
    return True


def config_class(convert):
    """The dataclass that a flag's JSON is read into. It is a default argument of a function that may be wrapped."""
    if not inspect.isfunction(convert):
        return None
    if "cls" in (parameters := inspect.signature(convert).parameters):
        return parameters["cls"].default
    return config_class(inspect.getclosurevars(convert).nonlocals.get("return_type"))


def bounds_of(field):
    constraints = field.default.metadata if isinstance(field.default, pydantic.fields.FieldInfo) else []
    return {
        name: getattr(each, name) for each in constraints for name in ("gt", "ge", "lt", "le") if hasattr(each, name)
    }


def keys_of(cls):
    """What each key of a JSON flag takes, where its type is a plain one."""
    keys = {}
    for field in cls.__dataclass_fields__.values():
        hints = get_type_hints(field.type) - {type(None)}
        keys[field.name] = key = {"bounds": bounds} if (bounds := bounds_of(field)) else {}
        if all(typing.get_origin(hint) is typing.Literal for hint in hints) and cls is config.SpeculativeConfig:
            key["choices"] = sorted({str(choice) for hint in hints for choice in typing.get_args(hint)})
        elif hints in ({int}, {float}) and cls is config.SpeculativeConfig:
            key["kinds"] = ["integer", "number"] if hints == {float} else ["integer"]
    return keys


def describe(action, option, bounds):
    if action.nargs == 0:
        negative = getattr(action, "negative_option_strings", set())
        if option in negative:
            return {"switch": True, "opposite_of": action.option_strings[0][2:].replace("-", "_")}
        off = f"--no-{option[2:]}"
        return {"switch": True, "off": off} if off in negative else {"switch": True}
    convert = action.type or str
    flag = {"kinds": [kind for kind, text in SAMPLES.items() if takes(convert, text)]}
    if cls := config.SpeculativeConfig if action.dest == "speculative_config" else config_class(convert):
        flag["kinds"] = ["object", *(["none"] if "none" in flag["kinds"] else [])]
        if getattr(cls, "__pydantic_config__", {}).get("extra") == "forbid":
            flag["keys"] = keys_of(cls)
    if choices := LATER_CHOICES.get(action.dest, action.choices):
        flag["choices"] = sorted({str(choice) for choice in choices})
    if action.dest in ANY_CASE:
        flag["any_case"] = True
    if "text" in flag["kinds"]:  # Then it takes any word.
        del flag["kinds"]
    if option != action.option_strings[0] and action.option_strings[0].startswith("--"):
        flag["same_as"] = action.option_strings[0][2:].replace("-", "_")
    if action.nargs is not None:
        flag["nargs"] = action.nargs
    if bounds.get(action.dest):
        flag["bounds"] = bounds[action.dest]
    return flag


def flags():
    bounds = {field.name: bounds_of(field) for cls in BOUNDED for field in dataclasses.fields(cls)}
    found = {
        option[2:].replace("-", "_"): describe(action, option, bounds)
        for option, action in serve_parser()._option_string_actions.items()
        if option.startswith("--") and not isinstance(action, argparse._HelpAction)
    }
    return {"version": vllm.__version__, "flags": dict(sorted(found.items()))}


def refusal(parser, arguments, parse_only):
    """All that `vllm serve` does before it starts an engine."""
    try:
        with contextlib.redirect_stderr(errors := io.StringIO()):
            parsed = parser.parse_args(arguments)
    except SystemExit:
        return errors.getvalue().strip().splitlines()[-1]
    if parse_only:
        return None
    try:
        parsed.model = parsed.model_tag
        ServeSubcommand().validate(parsed)
        AsyncEngineArgs.from_cli_args(parsed).create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    if sys.argv[1] == "flags":
        json.dump(flags(), ANSWER)
    else:
        json.dump([refusal(serve_parser(), each, sys.argv[1] == "parse") for each in json.load(sys.stdin)], ANSWER)
