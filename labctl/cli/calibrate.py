"""`labctl calibrate`."""

from typing import Any

from labctl.cli.options import study_command
from labctl.cli.study import run_options, run_study
from labctl.studies.calibrate import Calibrate


@study_command(Calibrate)
@run_options
def calibrate(**options: Any) -> None:
    """Load an engine for two minutes, and fit a model of it.

    \b
    Examples:
      labctl calibrate --model Qwen/Qwen3-8B --gpu l4,a100-80
      labctl calibrate --model qwen --url localhost:8000 --input-tokens 2000

    It measures prompts from a third to three times the given length. `labctl estimate --from RUN` then predicts any
    workload without a GPU. The exit status is 1 if the model does not describe the server.
    """
    run_study(Calibrate, **options)
