"""The result of `labctl quality`, as text and a table."""

import math
from collections.abc import Callable, Iterator

from labctl.core.formatting import TextTable, share
from labctl.core.results import Interval, Run
from labctl.metrics import agreement, caveats
from labctl.studies.quality.comparison import QualityResult, VariantQuality
from labctl.studies.summary import StudySummary

# A difference is found four times out of five if it is this many times the margin of a 95% interval.
_POWER_FACTOR = 1.43
_METHOD_WARNINGS = {
    "text": "It was scored at the start of each word, without its chat template. That gives a lower agreement.",
    "chat": "It has no completions API, so it was asked to continue each text. That is a rougher measure.",
}


def summarise_quality(result: QualityResult) -> StudySummary:
    rows = result.variants
    lines = [_headline(result), *(f"{each.name}: {each.problem}." for each in rows if each.problem)]
    lines += [*_limits(result), *_accuracy_limits(result)]
    pairs = [(row, run) for row in rows for run in result.runs if run.id == row.run]
    lines += caveats.lines({row.name: [*run.notes, *verdict_warnings(row, run)] for row, run in pairs})
    return StudySummary(f"Quality: {', '.join(dict.fromkeys(each.model for each in rows))}", lines, _table(result))


def summarise_run(run: Run) -> StudySummary | None:
    if not (sample := run.quality):
        return None
    line = f"{sample.tokens:,} tokens of {sample.texts} texts were scored. `labctl report` compares the variants."
    return StudySummary(f"Quality: {run.model} on {run.label}", [line], TextTable([], []))


def rejection(row: VariantQuality, run: Run) -> str | None:
    """Why `size` cannot recommend a variant that was run with --min-agreement."""
    if row.problem:
        return f"its agreement is not known: {row.problem}"
    least = run.spec["min_agreement"]
    return None if row.passed else f"its agreement of {share(row.agreement)} is below --min-agreement {least:g}"


def verdict_warnings(row: VariantQuality, run: Run) -> Iterator[str]:
    """What the reader must know to trust the agreement of one variant."""
    if not (sample := run.quality):
        return
    low, high = row.agreement_interval
    if (least := run.spec.get("min_agreement")) and not row.problem:
        if not row.is_reference and (low or 0) < least <= (high or 1):
            yield f"The interval of its agreement includes {least:g}, so the verdict is not certain. Raise --tokens."
        if row.is_reference and (row.agreement or 0) < least:
            yield f"It agrees with itself less than --min-agreement {least:g}, so even a copy of it would fail."
    if sample.method in _METHOD_WARNINGS:
        yield _METHOD_WARNINGS[sample.method]
    if sample.tokens < (wanted := run.spec.get("tokens", 0)):
        yield f"Only {sample.tokens:,} of {wanted:,} tokens were scored. Give more or longer texts with --prompts."
    if sample.texts_without_answer:
        yield (
            f"{sample.texts_without_answer:,} prompt(s) have no answer, so their own text was scored. "
            "Answers in a column `output` are closer to what the model writes."
        )
    if row.cut_answers:
        yield f"{row.cut_answers:,} of {row.rows:,} answers were cut at the token limit. Raise --output-tokens."


def _headline(result: QualityResult) -> str:
    reference, *others = result.variants
    if not (valid := [each for each in others if not each.problem]):
        if others or reference.problem:
            return "No agreement could be measured."
        return "There is only one variant. Add others with --vary, --engine, --model or --url."
    figures = ", ".join(f"{each.name} {share(each.agreement)}" for each in valid)
    text = f"Agreement with {reference.name} on the next token: {figures}."
    if not (least := result.min_agreement):
        return text
    if failed := [each.name for each in others if not each.passed]:
        return f"{text} Failed --min-agreement {least:g}: {', '.join(failed)}."
    return f"{text} All pass --min-agreement {least:g}."


def _limits(result: QualityResult) -> Iterator[str]:
    reference, *others = result.variants
    if reference.problem or reference.agreement is None:
        return
    yield (
        f"The noise floor: {reference.name} agrees with itself on {share(reference.agreement)} of "
        f"{reference.compared_tokens:,} tokens that it scored twice."
    )
    if not (valid := [each for each in others if not each.problem and each.agreement_interval[0] is not None]):
        return
    floor_margin = _margin(reference.agreement, reference.agreement_interval)
    closest = max(valid, key=lambda each: each.agreement or 0)
    detectable = _POWER_FACTOR * math.hypot(floor_margin, _margin(closest.agreement, closest.agreement_interval))
    if same := [each.name for each in valid if _is_like_noise(each, reference)]:
        yield f"This sample cannot tell {', '.join(same)} from the noise floor."
    texts = min(each.compared_texts for each in valid)
    yield (
        f"{min(each.compared_tokens for each in valid):,} tokens of {texts} texts can detect a loss of about "
        f"{100 * min(1, detectable):.1f} points of agreement. They may miss a fault that affects under "
        f"{agreement.rarest_fault_seen(texts):.0%} of texts, or only longer texts or other subjects."
    )
    if not reference.rows:
        yield "A different token is not always a worse one. --expected measures accuracy on your own task."


def _is_like_noise(row: VariantQuality, reference: VariantQuality) -> bool:
    has_lower_agreement = (row.agreement_interval[1] or 1) < (reference.agreement_interval[0] or 0)
    floor = reference.divergence_interval[1]
    has_higher_divergence = floor is not None and (row.divergence_interval[0] or 0) > floor
    return not (has_lower_agreement or has_higher_divergence)


def _accuracy_limits(result: QualityResult) -> Iterator[str]:
    for each in result.variants:
        low, high = each.accuracy_difference_interval
        if low is None or high is None:
            continue
        verdict = "no clear change" if low <= 0 <= high else "a loss" if high < 0 else "a gain"
        change = _with_interval(each.accuracy_difference, (low, high), _points, " points")
        yield f"Accuracy of {each.name} on {each.rows:,} rows: {verdict}, {change}."


def _margin(value: float | None, interval: Interval) -> float:
    return (value or 0) - (interval[0] or 0)


def _table(result: QualityResult) -> TextTable:
    rows = result.variants
    columns = {
        "variant": [f"{each.name} (reference)" if each.is_reference else each.name for each in rows],
        "agreement": [_with_interval(each.agreement, each.agreement_interval, _percent, "%") for each in rows],
    }
    has_accuracy = any(each.rows for each in rows)
    if any(each.divergence is not None for each in rows):
        # Beside the accuracy, 80 columns have no room for this interval.
        intervals = [(None, None) if has_accuracy else each.divergence_interval for each in rows]
        columns["KL divergence"] = [
            _with_interval(each.divergence, interval, _nats) for each, interval in zip(rows, intervals, strict=True)
        ]
    if has_accuracy:
        columns["accuracy"] = [share(each.accuracy) for each in rows]
    if result.min_agreement or any(each.problem for each in rows):
        columns["verdict"] = [_verdict(each) for each in rows]
    return TextTable(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def _verdict(row: VariantQuality) -> str:
    if row.problem:
        return "not scored" if row.agreement is None else "NOT VALID"
    return "-" if row.is_reference or row.passed is None else "passes" if row.passed else "FAILS"


def _with_interval(value: float | None, interval: Interval, text: Callable[[float], str], unit: str = "") -> str:
    if value is None:
        return "-"
    low, high = interval
    return text(value) + unit + ("" if low is None or high is None else f" ({text(low)} to {text(high)})")


def _percent(value: float) -> str:
    return share(value).removesuffix("%")


def _nats(value: float) -> str:
    return f"{value:.4f}" if value < 0.1 else f"{value:.3f}"


def _points(value: float) -> str:
    return f"{100 * value:+.1f}"
