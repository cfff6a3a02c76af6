"""`labctl quality`."""

from typing import Any

from labctl.cli.options import study_command
from labctl.cli.study import run_options, run_study
from labctl.studies.quality.quality_study import Quality


@study_command(Quality)
@run_options
def quality(**options: Any) -> None:
    """Measure how far each variant's output departs from the first's.

    \b
    Examples:
      labctl quality --model HuggingFaceTB/SmolLM2-135M-Instruct --gpu local \\
        --vary quantization=f16,q8_0,q4_0 --tokens 2000
      labctl quality --model qwen --url old=host1:8000 --url new=host2:8000 \\
        --prompts quiz.csv --expected truth --match choice

    Each variant predicts the next token in the same contexts. The exit status is 1 if a variant could not be scored,
    or if it fails --min-agreement.
    """
    run_study(Quality, **options)
