"""The real SGLang, if it is on PATH: its parser, and real inference on the CPU."""

import json

import msgspec
import psutil
import pytest

from labctl.engines.flag_table import FlagTable
from labctl.engines.sglang import sglang_settings
from tests.command import as_reported
from tests.engines.test_sglang import TRANSLATIONS, arguments_for
from tests.small_models import MODEL
from tests.testbed import sglang

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), sglang.needed]


def test_the_shipped_flags_are_those_of_its_parser():
    """If this fails, run `python -m tests.testbed.sglang`."""
    real, shipped = msgspec.convert(sglang.ask_parser("flags"), FlagTable), sglang_settings.table()
    assert (real.version, real.flags) == (shipped.version, shipped.flags)


def test_its_parser_takes_every_translation():
    lists = [["--model-path=m", *arguments_for(given)] for given, _ in TRANSLATIONS]
    assert sglang.ask_parser("parse", lists) == [None] * len(lists)


def test_a_benchmark_on_this_machine_listens_only_on_loopback_and_leaves_no_process(labctl):
    options = f"--concurrency 2 --requests 8 --input-tokens 32 --output-tokens 8 {sglang.ON_CPU}"
    process = labctl.start(f"bench --json --model {MODEL} --gpu local --engine sglang {options}")
    children, listening = set(), set()
    while process.poll() is None:
        try:
            children |= set(found := psutil.Process(process.pid).children(recursive=True))
            listening |= {each.laddr.ip for child in found for each in child.net_connections() if not each.raddr}
            psutil.wait_procs(found[:1], timeout=0.5)
        except psutil.NoSuchProcess:
            continue
    (run,) = json.loads(labctl.finish(process, as_reported).stdout)["runs"]
    (point,) = run["points"]
    assert (run["versions"]["sglang"], point["ok"], point["output_tokens"]["mean"]) == ("1.0.1", 8, 8)
    assert point["telemetry"]["prefix_cache_queries"] == 8 * point["input_tokens"]["mean"]
    assert run["hardware"]["device"].startswith("CPU")
    assert listening == {"127.0.0.1"}
    assert [child for child in children if child.is_running() and child.status() != "zombie"] == []
