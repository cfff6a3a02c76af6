"""`labctl bench`."""

from typing import Any

from labctl.cli.options import study_command
from labctl.cli.study import run_options, run_study
from labctl.studies.bench import Bench


@study_command(Bench)
@run_options
def bench(**options: Any) -> None:
    """Measure each model at each load, and store the results.

    \b
    Examples:
      labctl bench --model HuggingFaceTB/SmolLM2-135M-Instruct --gpu local \\
        --rate 1,2,4
      labctl bench --model Qwen/Qwen3-8B --gpu rtx4090,a100-80 --rate 1,5
      labctl bench --model qwen --url localhost:8000 --concurrency 8,32
      labctl bench --model Qwen/Qwen3-8B --gpu l4 --rate 5 \\
        --vary quantization=null,fp8 --vary max_num_seqs=32,128

    The exit status is 0 if every point is valid, 2 if the input is wrong, and 1 otherwise.
    """
    run_study(Bench, **options)
