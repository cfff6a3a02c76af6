"""What a study would do, in words. It reads the user's files and lists a model's, and changes nothing."""

from labctl.core import notation
from labctl.core.errors import LabError
from labctl.engines.llamacpp import gguf_weights
from labctl.engines.llamacpp.llamacpp_server import Settings
from labctl.engines.triton import triton_server
from labctl.measure import external_tools
from labctl.models import lora
from labctl.spec.spec import Spec
from labctl.store import run_folders
from labctl.studies import local
from labctl.workload import inputs
from labctl.workload.conversations import CPU_LENGTHS, GPU_LENGTHS


def describe(spec: Spec) -> dict[str, str]:
    server = spec.public()["url"] or ", ".join(dict.fromkeys(_local_server(spec, model) for model in spec.model))
    files = inputs.read_files(spec, seed=0)
    external_tools.check(spec, files)
    return {
        "models": ", ".join(spec.model),
        "server": server,
        "points": spec.outline,
        "tool": spec.load_tool,
        "length": _length(spec),
        "requests": _requests(spec, files) + (f", up to {spec.turns} turns" if spec.turns > 1 else ""),
        **({"trace": files.trace_timing} if files.trace_timing else {}),
        **({"notes": " ".join(files.notes)} if files.notes else {}),
        "results": str(run_folders.root(spec.results)),
    }


def _local_server(spec: Spec, model: str) -> str:
    """The engine that the run would choose, once that engine has accepted the settings."""
    try:
        source = gguf_weights.source_of(spec.adapter or model)
    except LabError:
        if not spec.engine:
            # Settings that only Triton has would be right for an adapter.
            is_for_triton = {*map(notation.key, spec.set)} & (
                triton_server.Settings.model_fields.keys() - Settings.model_fields
            )
            (triton_server.Settings if is_for_triton else Settings).parse(spec.set)
            return "llama.cpp on this machine, or Triton for a PEFT adapter (the model's files could not be listed)"
        source = None
    adapter = source if source and (spec.adapter or lora.is_adapter(source)) else None
    engine = triton_server.Settings if local.engine_of(spec, adapter) == "triton" else Settings
    engine.parse(spec.set)
    return f"{engine.engine} on this machine"


def _length(spec: Spec) -> str:
    if spec.study != "bench":
        return (
            f"at most {spec.time_limit:g} s"
            if spec.time_limit
            else "until the answer is precise, or its usual time is up"
        )
    if spec.runs_until_steady:
        longer = "" if spec.given_max_duration else ", or longer if the requests are long"
        return f"each until its figures are steady, at most {spec.max_duration:g} s{longer}"
    limits = [spec.requests and f"{spec.requests} requests", spec.duration and f"{spec.duration:g} s"]
    return " or ".join(limit for limit in limits if limit) or "the whole trace"


def _requests(spec: Spec, files: inputs.Files) -> str:
    if (trace := files.trace) and not trace.offsets_s:
        return f"the lengths of {len(trace.input_tokens):,} recorded requests"
    if trace:
        return (
            f"{len(trace.offsets_s):,} over {trace.offsets_s[-1]:,.3f} s as recorded, "
            f"with {sum(trace.input_tokens):,} tokens in and {sum(trace.output_tokens):,} out"
        )
    lengths = [
        str(given or gpu) + ("" if given or spec.url else f" ({cpu} on a CPU)")
        for given, gpu, cpu in zip((spec.input_tokens, spec.output_tokens), GPU_LENGTHS, CPU_LENGTHS, strict=True)
    ]
    prompts = f"{len(files.prompts):,} prompts" if files.prompts else f"{lengths[0]} tokens in"
    return f"{prompts}, {lengths[1]} tokens out"
