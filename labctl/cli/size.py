"""`labctl size`."""

from typing import Any

from labctl.cli.options import study_command
from labctl.cli.study import run_options, run_study
from labctl.studies.size import Size


@study_command(Size)
@run_options
def size(**options: Any) -> None:
    """Find each GPU's capacity under an SLO, and recommend one.

    \b
    Examples:
      labctl size --model Qwen/Qwen3-8B --gpu l4,a100-80 --rate 40 \\
        --slo ttft=500ms,tpot=50ms
      labctl size --model qwen --url localhost:8000 --slo ttft=500ms

    --rate is the load that must be served. The exit status is 1 if nothing can be recommended.
    """
    run_study(Size, **options)
