"""The result of `labctl calibrate`, as text and a table."""

import numpy as np

from labctl.core.engine_model import Calibration, FitCheck
from labctl.core.formatting import TextTable, figure
from labctl.core.results import Run
from labctl.simulate.step_time import duration_s
from labctl.studies.summary import StudySummary


def check_text(check: FitCheck) -> str:
    return f"its mean TPOT was {check.tpot_error:+.1%} off, and its mean TTFT {check.ttft_error:+.1%}"


def summarise_calibration(run: Run) -> StudySummary:
    assert run.calibration
    calibration, title = run.calibration, f"Calibrate: {run.model} on {run.gpu} {run.place_in_matrix}".rstrip()
    if calibration.problem or not calibration.check:
        lines = [
            f"The model does not describe this server: {calibration.problem}.",
            "`labctl size` and `labctl bench` measure such a server without a model.",
        ]
        return StudySummary(title, lines, TextTable([], [], ()))
    model, covered, check = calibration.model, calibration.covered, calibration.check
    slots = f"{model.max_num_seqs:,}" if model.max_num_seqs else f"at least {covered.running:,}"
    cache = f"about {model.cache_tokens:,}" if model.cache_tokens else f"at least {covered.context_tokens:,}"
    limits = (
        f"The engine runs {slots} requests at once and {model.max_num_batched_tokens:,} tokens in a step. "
        f"Its KV cache holds {cache} tokens, and prefix caching is {'on' if model.prefix_caching else 'off'}."
    )
    lines = [
        f"Fitted in {calibration.seconds:.0f} s. On {check.requests} requests that it was not fitted to, "
        f"{check_text(check)}.",
        limits if model.batches else f"The server does not batch: it is a plain queue with {slots} slots.",
        f"Prompts of {covered.shortest_input:,} to {covered.longest_input:,} tokens were measured.",
        *run.notes,
        f"`labctl estimate --from {run.id}` predicts any workload from this.",
    ]
    header = ["decoding", "context each", "prompt tokens", "fitted step ms", "±"]
    return StudySummary(title, lines, TextTable(header, _example_steps(calibration), ()))


def _example_steps(calibration: Calibration) -> list[list[str]]:
    """Steps within what was measured, each with twice the standard error of its fitted time."""
    model, covered = calibration.model, calibration.covered
    context = min(covered.longest_input // 3, covered.context_tokens)
    most = max(1, min(covered.running, covered.context_tokens // context))
    examples = [(1, 0), (max(1, most // 4), 0), (most, 0), (1, min(context, model.max_num_batched_tokens - 1))]
    rows = []
    for decoding, prefill in dict.fromkeys(examples if model.batches else examples[:1]):
        work = [np.array(each) for each in (prefill, decoding, decoding * context, prefill**2 / 2)]
        best_s, *others_s = (duration_s(each, *work) for each in (model.step, *calibration.alternatives))
        error = f"{2 * np.sqrt(np.mean((np.array(others_s) / best_s - 1) ** 2)):.1%}" if others_s else "-"
        rows.append([str(decoding), f"{context:,}", f"{prefill:,}", figure(1000 * float(best_s)), error])
    return rows
