"""The result of `labctl estimate`, as text and a table."""

from labctl.core.formatting import TextTable, figure
from labctl.core.results import ModelEstimate
from labctl.studies.summary import StudySummary, setting_texts


def summarise_estimate(result: ModelEstimate) -> StudySummary:
    rows = [
        [
            *(each.gpu, "yes" if each.fits else "no", figure(each.cache_gib), str(each.max_concurrency)),
            *(str(each.concurrency), figure(each.ttft_ms), figure(each.tpot_ms)),
        ]
        for each in result.options
    ]
    lines = [
        f"An estimate, not a measurement: {result.parameters / 1e9:.3g} billion parameters take "
        f"{figure(result.weights_gib)} GiB, and one request's KV cache takes {figure(result.request_cache_mib)} MiB."
    ]
    lines += dict.fromkeys(f"{each.gpu}: {each.reason}." for each in result.options if each.reason and len(rows) < 8)
    header = ["GPU", "fits", "cache GiB", "max streams", "at streams", "TTFT ms", "TPOT ms"]
    title = f"{result.model}, {result.input_tokens} tokens in, {result.output_tokens} tokens out"
    return StudySummary(
        ", ".join([f"Estimate: {title}", *setting_texts(result.settings)]), lines, TextTable(header, rows, (0, 1))
    )
