"""`labctl bench`, `size` and `tune`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from labctl.cli.following import run_on_cluster
from labctl.cli.options import SpecCommand, detach_option, json_option, lab_option, spec_from, spec_options
from labctl.cli.terminal import complain, print_fields, print_json

if TYPE_CHECKING:
    from labctl.spec.spec import Spec


def _study(described: Callable[[], None]) -> click.Command:
    """The command that `described` names and explains."""

    @click.command(described.__name__, cls=SpecCommand, help=described.__doc__)
    @spec_options(described.__name__)
    @click.option("--dry-run", is_flag=True, help="Check the options and files, and print the plan or the Workflow.")
    @detach_option
    @json_option
    @lab_option
    def command(dry_run: bool, detach: bool, as_json: bool, lab_file: Path, **options: Any) -> None:
        spec = spec_from(described.__name__, options, detach)
        if spec.on_cluster:
            sys.exit(run_on_cluster(spec, lab_file, dry_run, detach, as_json))
        if dry_run:
            _describe(spec, as_json)
        else:
            sys.exit(_measure(spec, as_json))

    return command


@_study
def bench() -> None:
    """Measure each model at each load, and store the results.

    \b
    Examples:
      labctl bench --model HuggingFaceTB/SmolLM2-135M-Instruct --gpu local \\
        --rate 1,2,4
      labctl bench --model Qwen/Qwen3-8B --gpu rtx4090,a100-80 --rate 1,5
      labctl bench --model qwen --url localhost:8000 --concurrency 8,32

    The exit status is 0 if every point is valid, 2 if the input is wrong, and 1 otherwise.
    """


@_study
def size() -> None:
    """Find each GPU's capacity under an SLO, and recommend one.

    \b
    Examples:
      labctl size --model Qwen/Qwen3-8B --gpu l4,a100-80 --rate 40 \\
        --slo ttft=500ms,tpot=50ms
      labctl size --model qwen --url localhost:8000 --slo ttft=500ms

    --rate is the load that must be served. The exit status is 1 if nothing can be recommended.
    """


@_study
def tune() -> None:
    """Find the engine's best settings under an SLO.

    \b
    Example:
      labctl tune --model Qwen/Qwen3-8B --gpu l4 --slo ttft=500ms --time-limit 1h

    After a kill, the same command goes on where it stopped.
    """


def _measure(spec: "Spec", as_json: bool) -> int:
    from labctl.cli.presenting import Presenter
    from labctl.cli.progress_display import TerminalProgress
    from labctl.studies.local import outcomes

    presenter, progress, status = Presenter(spec.study, as_json), TerminalProgress(), 0
    try:
        for outcome in outcomes(spec, progress):
            progress.clear()
            run, error_status = outcome.run, getattr(outcome.error, "exit_status", 1)
            if run.points or error_status != 2:
                presenter.add(run)
            if run.error:
                complain(f"Error: {run.error}")
            status = max(status, 0 if run.succeeded else error_status)
    finally:
        progress.clear()
        if presenter.runs:
            status = max(status, presenter.conclude())
    return status


def _describe(spec: "Spec", as_json: bool) -> None:
    from labctl.studies.dry_run import describe

    plan = describe(spec)
    if as_json:
        points = [{"load": load} for load in spec.loads]
        runs = [{"model": model, "gpu": spec.site, "tool": spec.load_tool, "points": points} for model in spec.model]
        print_json({"plan": plan, "spec": spec.public(), "runs": runs})
    else:
        print_fields(plan)
