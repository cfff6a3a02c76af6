"""Asks the real SGLang about its settings. It runs in SGLang's own Python, and imports nothing of labctl.

sglang_parser.py flags    prints the flags of `sglang serve`, as labctl/engines/sglang/sglang_flags.json holds them
sglang_parser.py parse    reads a JSON list of argument lists, and prints the parser's refusal of each, or null
"""

import argparse
import contextlib
import io
import json
import sys

ANSWER, sys.stdout = sys.stdout, sys.stderr

from sglang.srt.server_args import ServerArgs  # noqa: E402
from sglang.version import __version__  # noqa: E402

KINDS = {int: ["integer"], float: ["integer", "number"]}


def describe(action, option):
    if action.nargs == 0:
        off = f"--no-{option[2:]}"
        flag = {"switch": True} | ({"off": off} if off in action.option_strings else {})
    else:
        flag = {
            "kinds": KINDS.get(action.type),
            "choices": sorted(map(str, action.choices or [])),
            "nargs": action.nargs,
        }
    if option != action.option_strings[0] and not isinstance(action, argparse.BooleanOptionalAction):
        flag["same_as"] = action.option_strings[0][2:].replace("-", "_")
    return {key: value for key, value in flag.items() if value}


def flags(parser):
    found = {
        option[2:].replace("-", "_"): describe(action, option)
        for option, action in parser._option_string_actions.items()
        # A flag that was removed is still in the parser, with the message that refuses it.
        if option.startswith("--") and not getattr(action, "error_message", None)
    }
    return {"version": __version__, "flags": dict(sorted(found.items()))}


def refusal(parser, arguments):
    try:
        with contextlib.redirect_stderr(errors := io.StringIO()):
            parser.parse_args(arguments)
    except SystemExit:
        return errors.getvalue().strip().splitlines()[-1]
    return None


if __name__ == "__main__":
    ServerArgs.add_cli_args(serve := argparse.ArgumentParser(add_help=False))
    answer = flags(serve) if sys.argv[1] == "flags" else [refusal(serve, each) for each in json.load(sys.stdin)]
    json.dump(answer, ANSWER)
