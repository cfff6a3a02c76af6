"""The options that `quality` and `size --min-agreement` share, and the checks that they need."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self, cast

from labctl.cluster.workflow_spec import MatrixSpec
from labctl.core.errors import InputError, LabError
from labctl.core.matching import DEFAULT_MATCH
from labctl.engines import engine_of
from labctl.spec.base import Section, internal, option
from labctl.spec.value_types import number, whole_number
from labctl.studies.study_types import LoadStudy

if TYPE_CHECKING:
    from labctl.cluster.submission import WorkflowPlan
    from labctl.cluster.workflow import Branch
    from labctl.lab.config import Lab
    from labctl.measure.experiment import Experiment
    from labctl.spec.variants import Misfit
    from labctl.studies.quality.sample import Text
    from labctl.workload.tokenizer import Tokenizer

DEFAULT_TOKENS = 10_000
DEFAULT_ANSWER_TOKENS = 256
# The default deadline assumes an engine as slow as this.
_TOKENS_PER_S = 10

SampleSize = Annotated[int, whole_number(1, 200_000)]


class AgreementOptions(LoadStudy, MatrixSpec):
    min_agreement: Annotated[float, number(gt=0, le=1)] | None = option(
        Section.RESULTS, "X", "Reject a variant whose top token equals the first variant's less often, such as 0.97."
    )
    tokens: SampleSize = option(
        Section.RESULTS, "N", "The tokens on which agreement is measured. [10000]", default=DEFAULT_TOKENS
    )

    expected: str | None = internal(None)
    match: str = internal(DEFAULT_MATCH)
    # In a narrowed spec: the model, the site and the name of the command's first variant.
    reference: list[str] = internal([])

    @property
    def scores_quality(self) -> bool:
        return self.min_agreement is not None

    @property
    def longest_answer(self) -> int:
        return self.output_tokens or DEFAULT_ANSWER_TOKENS

    @property
    def longest_passage(self) -> int:
        """The most tokens that are scored in one text."""
        return DEFAULT_ANSWER_TOKENS

    @property
    def scoring_time_s(self) -> float:
        return self.tokens / _TOKENS_PER_S if self.scores_quality else 0

    @property
    def reference_key(self) -> list[str]:
        first = self.changes_for(self.combinations[0], self.site)["variant"]
        return self.reference or [self.model[0], self.site, first or ""]

    def narrowed(self, model: str, gpu: str, **changes: Any) -> Self:
        return super().narrowed(model, gpu, **changes, reference=self.reference_key)

    def check(self) -> None:
        super().check()
        if not self.scores_quality:
            if "tokens" in self.given:
                raise InputError("--tokens needs --min-agreement")
        elif not self.request_kind.streams_text:
            raise InputError(f"agreement is measured on generated text, which --endpoint {self.endpoint} does not give")
        elif self.gpu and not (engine := engine_of(self)).token_id_api():
            raise InputError(f"agreement cannot be measured on {engine.title}; choose another --engine")

    def read_texts(self) -> "list[Text]":
        from labctl.studies.quality.sample import read_texts

        return read_texts(self.prompts, self.encoding, self.expected, self.match)

    def check_together(self, experiments: "dict[str, Experiment]", misfits: "Sequence[Misfit]") -> None:
        if self.scores_quality:
            self._check_variants({name: each.site.tokenizer for name, each in experiments.items()}, misfits)

    def plan_workflow(self, lab: "Lab", say: Callable[[str], None], dry_run: bool = False) -> "WorkflowPlan":
        plan = super().plan_workflow(lab, say, dry_run)
        if self.scores_quality:
            from labctl.workload.tokenizer import Tokenizer

            tokenizers: dict[str, Tokenizer | None] = {}
            for model in self.model if len(self.model) > 1 and self.gpu and not (self.tokenizer or dry_run) else ():
                # If only the cluster can read a model, its tokenizer is compared when the runs have ended.
                with contextlib.suppress(LabError):
                    tokenizers[model] = Tokenizer.named(model)
            # The plan has the lab's names of the GPUs.
            checked = self.changed(reference=cast(Self, plan.spec).reference_key)
            checked._check_variants(tokenizers or {self.model[0]: None}, plan.misfits)
        return plan

    def _check_variants(self, tokenizers: "dict[str, Tokenizer | None]", misfits: "Sequence[Misfit]") -> None:
        from labctl.studies.quality.scoring import check_comparable

        for misfit in misfits:
            if [misfit.model, misfit.gpu, misfit.variant or ""] == self.reference_key:
                raise InputError(f"the first variant is the reference, and it cannot run: {misfit}")
        check_comparable(self, tokenizers)

    def branches_to_rerun(self, unfinished: "Sequence[Branch]") -> "list[Branch]":
        """Variants are compared within one workflow, so all of them run again."""
        from labctl.cluster.workflow import branches

        return branches(self) if self.scores_quality and unfinished else super().branches_to_rerun(unfinished)
