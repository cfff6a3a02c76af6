"""The flags of the pinned vLLM's `vllm serve`.

vllm_flags.json is generated from vLLM's own parser by `python -m tests.testbed.vllm_flags`.
"""

import functools
from pathlib import Path

from labctl.engines.flag_table import FlagTable

FILE = Path(__file__).with_suffix(".json")


@functools.cache
def table() -> FlagTable:
    return FlagTable.read(FILE, "vLLM", "vllm serve --help=all")
