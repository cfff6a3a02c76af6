"""What a study would do on this machine. It reads the user's files and lists a model's files, and changes nothing."""

from labctl.measure.experiment import check_engine, read_files
from labctl.sites.local import describe_local_server
from labctl.spec.load import CPU_LENGTHS, GPU_LENGTHS
from labctl.spec.variants import Variant, check_each, variants_of
from labctl.store import run_folders
from labctl.studies.study_types import LoadStudy
from labctl.workload import inputs


def describe(spec: LoadStudy) -> dict[str, str]:
    variants = variants_of(spec)
    files = read_files(variants[0].spec, seed=0)
    servers, misfits = check_each(variants, lambda variant: _server(variant, files))
    plan = {"models": ", ".join(spec.model), "server": ", ".join(dict.fromkeys(text for _, text in servers))}
    if len(variants) > len(spec.model):
        plan["runs"] = f"{len(servers)}: {', '.join(variant.name for variant, _ in servers)}"
        plan["skipped"] = "; ".join(map(str, misfits))
    requests = "; ".join(dict.fromkeys(_requests(each.spec, files) for each in variants))
    plan |= {"points": spec.outline, "tool": spec.load_tool, "length": spec.length_text}
    plan |= {"requests": requests, "trace": files.trace_timing, "notes": " ".join(files.notes)}
    return {name: text for name, text in plan.items() if text} | {"results": str(run_folders.root(spec.results))}


def _server(variant: Variant[LoadStudy], files: inputs.WorkloadFiles) -> str:
    check_engine(variant.spec, files)
    spec = variant.spec
    if not spec.url:
        return describe_local_server(spec, variant.model)
    url = spec.public()["url"]
    return f"{spec.url_name}={url[spec.url_name]}" if spec.url_name else str(url)


def _requests(spec: LoadStudy, files: inputs.WorkloadFiles) -> str:
    if "input_tokens" not in spec.options():  # The study chooses its own requests.
        return ""
    if (trace := files.trace) and not trace.offsets_s:
        return f"the lengths of {len(trace.input_tokens):,} recorded requests"
    if trace:
        return (
            f"{len(trace.offsets_s):,} over {trace.offsets_s[-1]:,.3f} s as recorded, "
            f"with {sum(trace.input_tokens):,} tokens in and {sum(trace.output_tokens):,} out"
        )
    tokens_in, tokens_out = (
        str(given or gpu) + ("" if given or spec.url else f" ({cpu} on a CPU)")
        for given, gpu, cpu in zip((spec.input_tokens, spec.output_tokens), GPU_LENGTHS, CPU_LENGTHS, strict=True)
    )
    if not spec.request_kind.streams_text:
        each = f"from {len(files.prompts):,} prompts" if files.prompts else f"of {tokens_in} tokens"
        return f"{spec.endpoint}, each with {spec.batch_size} text(s) {each}"
    text = (
        f"{f'{len(files.prompts):,} prompts' if files.prompts else f'{tokens_in} tokens in'}, {tokens_out} tokens out"
    )
    if spec.images:
        text += f", {spec.images} image(s) of {spec.image_size}"
    if spec.text:
        text += f", {spec.text} text"
    if spec.turns == 1:
        return text
    if files.prompts:
        return f"{text}, up to {spec.turns} turns"
    added = f"{spec.follow_up_tokens} tokens" if spec.follow_up_tokens else "a new prompt as long as the first"
    return f"{text}, {spec.turns} turns; each later turn holds all the earlier ones and adds {added}"
