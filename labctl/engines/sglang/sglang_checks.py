"""Raises InputError for settings that SGLang refuses at its start. In case of doubt, the settings pass."""

from labctl.core.errors import InputError
from labctl.engines.engine import ModelConfig, Settings
from labctl.engines.sglang import sglang_settings
from labctl.engines.sglang.sglang_server import WHEEL
from labctl.engines.vllm import vllm_checks, vllm_flags
from labctl.lab.config import Lab

# With these, SGLang has no HTTP server that answers by itself.
_WITHOUT_A_SERVER = ("grpc_mode", "encoder_only")
# With these, it listens on every address, or starts processes that labctl cannot stop.
_NOT_LOCAL = ("use_ray", "dist_init_addr", "nccl_init_addr", "grpc_port")
_HINTS = {
    "speculative_config": "set SGLang's speculative_algorithm and the settings that go with it",
    "enable_expert_parallel": "set SGLang's ep_size",
    "enable_auto_tool_choice": "SGLang needs only tool_call_parser",
}


def check_values(settings: Settings, lab: Lab | None) -> None:
    """The flags are checked against SGLang's parser only if the release is the pinned one."""
    table, flags = sglang_settings.table(), sglang_settings.translated(settings)
    pinned = lab.images.has_default_sglang if lab else WHEEL.is_pinned()
    for name, value in flags.items():
        full = table.full_name(name)
        if name not in table.flags and name in vllm_flags.table().flags:
            hint = _HINTS.get(name, "leave it out, or pass --engine vllm")
            raise InputError(f"{name} is a setting of vLLM, and SGLang has none of that name; {hint}")
        # The name of a removed flag, such as disable_cuda_graph, can look like the abbreviation of another.
        if full not in (None, name) and (pinned or full in sglang_settings.USED_BY_LABCTL):
            raise InputError(f"SGLang has no setting {name}; did you mean {full}?")
        if value and full in _WITHOUT_A_SERVER:
            raise InputError(f"with {name}, SGLang has no HTTP server to measure; leave that setting out")
        if not lab and ((value and full in _NOT_LOCAL) or (full in ("dp_size", "nnodes") and value != 1)):
            raise InputError(f"{name} cannot be used with --gpu local; start SGLang yourself and pass --url")
    if pinned:
        table.check(flags)


def check_context(sized: Settings, config: ModelConfig) -> None:
    # SGLang applies the factor of rotary scaling in more cases than the pinned vLLM does.
    vllm_checks.check_context(sized, config, pinned=False)
