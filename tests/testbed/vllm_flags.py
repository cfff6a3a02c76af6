"""The real vLLM's flags. After a change of the pinned vLLM, `python -m tests.testbed.vllm_flags` updates labctl's."""

import json
import subprocess
from pathlib import Path

from labctl.engines.vllm import vllm_flags
from tests.testbed import vllm


def _ask(question, given=None):
    command = [vllm.python(), "-P", Path(__file__).with_name("vllm_parser.py"), question]
    result = subprocess.run(command, input=json.dumps(given), env=vllm.environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def flags():
    return _ask("flags")


def refusals(argument_lists, parse_only=False):
    """For each list of arguments of `vllm serve`, why vLLM refuses it, or None."""
    return _ask("parse" if parse_only else "check", argument_lists)


def write_table(file, found):
    """One flag on each line."""
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(flag)}" for name, flag in found["flags"].items())
    file.write_text(f'{{"version": "{found["version"]}", "flags": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    write_table(vllm_flags.FILE, flags())
