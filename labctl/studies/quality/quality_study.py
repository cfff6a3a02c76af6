"""The study of `labctl quality`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from labctl.core.errors import InputError
from labctl.core.matching import DEFAULT_MATCH, MATCH_HELP, MATCH_RULES
from labctl.spec.base import Section, internal, option
from labctl.spec.load import Concurrencies
from labctl.spec.value_types import Name, Tokens, one_of
from labctl.studies.quality.options import DEFAULT_ANSWER_TOKENS, AgreementOptions
from labctl.studies.study_types import ENGINE_START_S, Conclusion

if TYPE_CHECKING:
    from labctl.core.results import Run
    from labctl.measure.experiment import Experiment
    from labctl.spec.variants import Misfit
    from labctl.studies.summary import StudySummary

# The default deadline allows this long for the answers of --expected.
_ANSWERS_S = 4 * 3600


class Quality(AgreementOptions):
    name = command = "quality"
    shows_each_run = records_telemetry = False

    concurrency: Concurrencies = option(
        Section.CLIENT, "C", "Requests in flight. [32; 8 with --url]", default=[], repeatable=True
    )
    prompts: Path | None = option(
        Section.REQUESTS, "FILE", "Your prompts, best with typical answers in a column `output`. [labctl's own texts]"
    )
    encoding: Name = option(
        Section.REQUESTS, "NAME", "The encoding of --prompts. [utf-8]", default="utf-8", needs=["prompts"]
    )
    expected: Name | None = option(
        Section.ANSWERS, "COLUMN", "Also measure accuracy against this column of --prompts.", needs=["prompts"]
    )
    match: Annotated[str, one_of(*MATCH_RULES)] = option(
        Section.ANSWERS, "RULE", MATCH_HELP, default=DEFAULT_MATCH, needs=["expected"], choices=MATCH_RULES
    )
    output_tokens: Tokens = option(
        Section.ANSWERS, "N", "The most tokens of an answer to score or to write. [256]", default=DEFAULT_ANSWER_TOKENS
    )

    # It sends no load, so these options of a load do not apply.
    input_tokens: int | None = internal(None)
    input_stddev: float = internal(0.0)
    output_stddev: float = internal(0.0)
    prefix_tokens: int = internal(0)
    trace: Path | None = internal(None)
    max_input_tokens: int | None = internal(None)
    max_output_tokens: int | None = internal(None)
    seed: int | None = internal(None)
    warmup: int | None = internal(None)
    tool: str | None = internal(None)
    drain: float = internal(600.0)
    workers: int | None = internal(None)
    slo: dict[str, float] = internal({})
    percentile: float = internal(95.0)

    @property
    def scores_quality(self) -> bool:
        return True

    @property
    def longest_passage(self) -> int:
        return self.output_tokens

    def check(self) -> None:
        super().check()
        if len(self.concurrency) > 1:
            raise InputError("quality takes one --concurrency")

    def check_matrix(self) -> None:
        super().check_matrix()
        if "output_tokens" in self.vary:
            raise InputError("--vary output_tokens does not apply to quality: all variants get the same texts")

    def run(self, experiment: "Experiment") -> None:
        from labctl.studies.quality.scoring import score, scoring_settings

        if not experiment.run.quality:
            settings = scoring_settings(self, experiment.request_tokens)
            with experiment.catching_errors(), experiment.serving(settings) as server:
                score(self, experiment, server)

    @property
    def outline(self) -> str:
        return "agreement with the first variant" + (", and accuracy" if self.expected else "")

    @property
    def length_text(self) -> str:
        return f"{self.tokens:,} tokens, from {len(self.read_texts()):,} texts"

    def time_per_model_s(self, trace_s: float | None) -> float:
        return ENGINE_START_S + self.scoring_time_s + (_ANSWERS_S if self.expected else 0)

    def figures(self, run: "Run", label: str) -> list[str]:
        return [f"{label}: {run.quality.tokens:,} tokens scored"] if run.quality else []

    def summary(self, run: "Run") -> "StudySummary | None":
        from labctl.studies.quality.quality_summary import summarise_run

        return summarise_run(run)

    def conclude(self, runs: "Sequence[Run]", misfits: "Sequence[Misfit]" = ()) -> Conclusion:
        from labctl.studies.quality.comparison import compare_command
        from labctl.studies.quality.quality_summary import summarise_quality

        result = compare_command(self, runs, misfits)
        return Conclusion(result, summarise_quality(result), runs[0] if runs else None, result.exit_status)
