"""The real SGLang, on the CPU. It is 6 GB, so the tests do not install it: they use the one that is on PATH.
On a CPU it also imports the package `vllm`, which its Python must be able to find.

After a change of the pinned SGLang, `python -m tests.testbed.sglang` updates labctl's table of its flags.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from labctl.engines.sglang import sglang_settings
from labctl.engines.sglang.sglang_server import WHEEL
from tests.testbed.vllm_flags import write_table

# The settings with which it does real inference on a CPU, in little memory.
ON_CPU = (
    "--set device=cpu --set attention_backend=torch_native --set sampling_backend=pytorch --set grammar_backend=none "
    "--set max_total_tokens=4096 --set max_num_seqs=4 --set enforce_eager=true --set dtype=float32"
)
PROGRAM = (_found := shutil.which("sglang")) and Path(_found).resolve()
needed = pytest.mark.skipif(not PROGRAM, reason="the real SGLang is not on PATH")


def ask_parser(question, given=None):
    """See sglang_parser.py."""
    command = [PROGRAM.with_name("python"), "-P", Path(__file__).with_name("sglang_parser.py"), question]
    environment = {**os.environ, **WHEEL.variables, "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, input=json.dumps(given), env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


if __name__ == "__main__":
    write_table(sglang_settings.FLAGS_FILE, ask_parser("flags"))
