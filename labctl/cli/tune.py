"""`labctl tune`."""

from typing import Any

from labctl.cli.options import study_command
from labctl.cli.study import run_options, run_study
from labctl.studies.tune import Tune


@study_command(Tune)
@run_options
def tune(**options: Any) -> None:
    """Find the engine's best settings under an SLO.

    \b
    Example:
      labctl tune --model Qwen/Qwen3-8B --gpu l4 --slo ttft=500ms --time-limit 1h

    Scheduler settings are explored in a simulator, and the engine is started to verify the best of them. The winner
    is measured against the defaults. If it is interrupted, the same command resumes the search.
    """
    run_study(Tune, **options)
