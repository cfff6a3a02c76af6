import msgspec

from labctl.engines.flag_table import FlagTable
from labctl.engines.vllm import vllm_flags
from labctl.lab.config import Images
from tests.testbed.vllm_flags import flags


def test_the_shipped_flags_are_those_of_the_pinned_vllms_parser():
    """If this fails, run `python -m tests.testbed.vllm_flags`."""
    real = msgspec.convert(flags(), FlagTable)
    assert Images().vllm.endswith(f":v{real.version}")
    assert (vllm_flags.table().version, vllm_flags.table().flags) == (real.version, real.flags)
