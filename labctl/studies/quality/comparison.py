"""Compares the stored predictions of each variant with the reference's. The field names are the keys of `--json`."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from labctl.core import gpus
from labctl.core.errors import LabError
from labctl.core.formatting import share
from labctl.core.notation import short_name
from labctl.core.results import Interval, Run
from labctl.metrics import agreement, caveats
from labctl.serving.next_token import Prediction
from labctl.spec.variants import Misfit, variants_of
from labctl.studies.quality.scores import Scores, read_scores

if TYPE_CHECKING:
    from labctl.studies.quality.options import AgreementOptions

# Real engines agree with themselves on well over 90% of tokens. Below this, a server samples or answers at random.
_LEAST_SELF_AGREEMENT = 0.5
# In real text no token is predicted this often, in a sample that has at least so many tokens.
_MOST_OF_ONE_TOKEN, _ENOUGH_TOKENS = 0.8, 20
# Servers with one tokenizer may still count this share of the steps differently.
_MOST_UNEQUAL_COUNTS = 0.02

_Predictions = Sequence[Sequence[Prediction]]


class VariantQuality(Struct, kw_only=True):
    """The figures of the reference compare it with itself, and are the noise floor."""

    name: str
    model: str
    gpu: str
    settings: dict[str, Any]
    run: str | None = None
    is_reference: bool = False
    tokens: int = 0
    # What the figures rest on. For the reference, that is the part of the sample that was scored twice.
    compared_tokens: int = 0
    compared_texts: int = 0
    agreement: float | None = None
    agreement_interval: Interval = (None, None)
    # The mean KL divergence from the reference, in nats.
    divergence: float | None = None
    divergence_interval: Interval = (None, None)
    self_agreement: float | None = None
    # With --expected.
    rows: int = 0
    cut_answers: int = 0
    accuracy: float | None = None
    accuracy_difference: float | None = None
    accuracy_difference_interval: Interval = (None, None)
    # None without --min-agreement. A variant that has no valid agreement does not pass.
    passed: bool | None = None
    other_tokenizer: bool = False
    # Why its agreement is missing or not valid.
    problem: str | None = None


class QualityResult(Struct, kw_only=True):
    min_agreement: float | None
    # In the order given. The first is the reference.
    variants: list[VariantQuality]
    runs: list[Run]

    @property
    def exit_status(self) -> int:
        if any(each.other_tokenizer and each.accuracy is None for each in self.variants):
            return 2
        failed = (each.passed is False or (each.problem and not each.other_tokenizer) for each in self.variants)
        return int(any(failed))


def compare_command(spec: "AgreementOptions", runs: Sequence[Run], misfits: Sequence[Misfit]) -> QualityResult:
    """A row for each variant of the command, including those that did not run."""
    if spec.gpu:  # The runs have the lab's names of the GPUs, which may be longer than those that were typed.
        present = {each.gpu for each in runs} | {each.gpu for each in misfits}
        spec = spec.changed(gpu=[gpus.meant_by(typed, present) or typed for typed in spec.gpu], price={})
    rows: list[VariantQuality] = []
    for variant in variants_of(spec):
        if run := next(filter(variant.is_measured_by, runs), None):
            row = judge(run, runs)
        else:
            reason = next((each.reason for each in misfits if each == variant.misfit(each.reason)), "it has no result")
            row = VariantQuality(name="", model=variant.model, gpu=variant.spec.site, problem=reason, settings={})
            row.settings, row.passed = variant.spec.public()["set"], False if spec.min_agreement else None
        row.name, row.is_reference = variant.name, not rows
        rows.append(row)
    return QualityResult(min_agreement=spec.min_agreement, variants=rows, runs=list(runs))


def command_key(run: Run) -> object:
    """It is equal for the runs of one command and workload."""
    return run.study, run.seed, run.benchmark, run.workload


def reference_of(run: Run, others: Sequence[Run]) -> Run | None:
    """The scored run of the first variant of this run's command. With --seed, several commands may look alike."""
    if not run.quality:
        return None
    alike = [
        each
        for each in others
        if each.quality
        and [each.model, each.gpu, each.variant or ""] == each.quality.reference == run.quality.reference
        and command_key(each) == command_key(run)
        and (run.benchmark or each.started <= run.started)
    ]
    if any(each is run for each in alike):
        return run
    return max(alike, key=lambda each: each.started, default=None)


def judge(run: Run, others: Sequence[Run]) -> VariantQuality:
    """The run against its reference, which is looked for among `others`."""
    row = VariantQuality(name=run.label, model=run.model, gpu=run.gpu, settings=run.spec.get("set", {}), run=run.id)
    try:
        _fill(row, run, reference_of(run, others))
    except LabError as error:
        row.problem = str(error)
    if least := run.spec.get("min_agreement"):
        row.passed = not row.problem and (row.is_reference or (row.agreement or 0) >= least)
    return row


def _fill(row: VariantQuality, run: Run, reference: Run | None) -> None:
    """Raises LabError at the first figure that cannot be computed."""
    if not run.quality:
        raise LabError((run.error or f"its run is {run.status}").splitlines()[0])
    scores, row.tokens, row.is_reference = read_scores(run), run.quality.tokens, reference is run
    row.self_agreement = _self_agreement(scores)
    if scores.answers:
        row.rows, row.cut_answers = len(scores.answers), sum(each.cut for each in scores.answers)
        row.accuracy = sum(each.correct for each in scores.answers) / row.rows
    if not (reference and reference.quality):
        model, gpu, variant = run.quality.reference
        raise LabError(f"its reference, {short_name(model)} on {gpu} {variant}".strip() + ", has no scores here")
    if row.is_reference:
        _compare(row, scores.predictions, scores.repeated)
        row.problem = caveats.NONSENSE if run.output_check_failed else _why_not_valid(scores)
        return
    if run.inputs != reference.inputs:
        raise LabError("the file of prompts changed after the reference was scored")
    theirs = read_scores(reference)
    if scores.answers and len(scores.answers) == len(theirs.answers):
        sides = ([each.correct for each in side.answers] for side in (theirs, scores))
        row.accuracy_difference, row.accuracy_difference_interval = agreement.paired_difference(*sides)
    if run.quality.method != reference.quality.method:
        raise LabError(
            f"it was scored through {run.quality.method}, but the reference through {reference.quality.method}"
        )
    if run.quality.fingerprint != reference.quality.fingerprint or _counts_differ(
        theirs.predictions, scores.predictions
    ):
        row.other_tokenizer = True
        raise LabError("it has another tokenizer than the reference, so their tokens cannot be compared")
    if reference.output_check_failed or _why_not_valid(theirs):
        raise LabError("the reference is not valid")
    _compare(row, theirs.predictions, scores.predictions)
    row.problem = _why_not_valid(scores)


def _compare(row: VariantQuality, reference: _Predictions, other: _Predictions) -> None:
    """A text may end early on one side, if that server's context is short."""
    texts = [pairs for a, b in zip(reference, other, strict=True) if (pairs := list(zip(a, b, strict=False)))]
    if not texts:
        raise LabError("no text fits in the engine's context; raise max_model_len")
    row.compared_tokens, row.compared_texts = sum(map(len, texts)), len(texts)
    row.agreement, row.agreement_interval = agreement.clustered_share(
        [[a.token == b.token for a, b in pairs] for pairs in texts]
    )
    divergences = [
        [each for a, b in pairs if (each := agreement.divergence(a.logprobs, b.logprobs)) is not None]
        for pairs in texts
    ]
    if any(divergences):
        row.divergence, row.divergence_interval = agreement.clustered_mean(divergences)


def _self_agreement(scores: Scores) -> float | None:
    passes = zip(scores.predictions, scores.repeated, strict=True)
    same = [a.token == b.token for first, second in passes for a, b in zip(first, second, strict=False)]
    return sum(same) / len(same) if same else None


def _why_not_valid(scores: Scores) -> str | None:
    if (repeated := _self_agreement(scores)) is not None and repeated < _LEAST_SELF_AGREEMENT:
        return (
            f"its output is noise: it repeats only {share(repeated)} of its own tokens; "
            "check that the server runs a real model and accepts temperature 0"
        )
    counts = Counter(each.token for text in scores.predictions for each in text)
    if counts.total() >= _ENOUGH_TOKENS and max(counts.values()) > _MOST_OF_ONE_TOKEN * counts.total():
        return "it predicts the same token in nearly every context; check that the server runs a real model"
    return None


def _counts_differ(reference: _Predictions, other: _Predictions) -> bool:
    """For servers that were sent text: whether they count the same words as different numbers of tokens."""
    unequal = [
        b1.context_tokens - b0.context_tokens != a1.context_tokens - a0.context_tokens
        for texts in zip(reference, other, strict=True)
        for (a0, b0), (a1, b1) in pairwise(zip(*texts, strict=False))
        if a0.context_tokens and a1.context_tokens and b0.context_tokens and b1.context_tokens
    ]
    return sum(unequal) > _MOST_UNEQUAL_COUNTS * len(unequal)
