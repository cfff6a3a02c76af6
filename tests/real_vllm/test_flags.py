"""labctl refuses what the real vLLM refuses, and gives it arguments that it takes."""

import pytest

from labctl.core.errors import CrashError
from labctl.engines.vllm import vllm_flags, vllm_settings
from tests.specs import parse_spec
from tests.testbed import vllm as real
from tests.testbed.vllm_flags import refusals
from tests.vllm_settings import ACCEPTED, REFUSED

pytestmark = pytest.mark.slow
SPEC = parse_spec({"model": "m", "gpu": "l4", "rate": 1})


def refusals_of(cases):
    model = str(real.small_model())
    return refusals(
        [
            [model, *vllm_settings.arguments(vllm_settings.sized(SPEC, each, 640, {"max_position_embeddings": 8192}))]
            for each in cases
        ]
    )


def test_vllm_takes_the_arguments_for_settings_that_labctl_accepts():
    assert [(case, why) for case, why in zip(ACCEPTED, refusals_of(ACCEPTED), strict=True) if why] == []


def test_vllm_refuses_the_settings_that_labctl_refuses():
    cases = [settings for settings, _ in REFUSED]
    assert [case for case, why in zip(cases, refusals_of(cases), strict=True) if not why] == []


def test_the_parser_takes_every_switch_on_and_off():
    names = [name for name, flag in vllm_flags.table().flags.items() if flag.switch]
    both = [["m", *vllm_settings.arguments(dict.fromkeys(names, value))] for value in (True, False)]
    assert refusals(both, parse_only=True) == [None, None]


def test_a_crash_of_the_engine_core_is_shown_with_its_cause():
    with pytest.raises(CrashError) as crash, real.serving(real.small_model(), weights_gib=23.9):
        pass
    assert "out of GPU memory (No available memory for the cache" in str(crash.value).splitlines()[0]
