"""The `labctl` command, and the one place where errors become messages and exit statuses."""

import sys
from typing import Any

import click

from labctl import __version__
from labctl.cli import checkpoints
from labctl.cli.api import api
from labctl.cli.batch import batch
from labctl.cli.bench import bench
from labctl.cli.down import down
from labctl.cli.estimate import estimate
from labctl.cli.import_results import import_results
from labctl.cli.init import init
from labctl.cli.jobs import jobs_group
from labctl.cli.open_ui import open_ui
from labctl.cli.report import report
from labctl.cli.runs import runs
from labctl.cli.serve import serve
from labctl.cli.size import size
from labctl.cli.status import status
from labctl.cli.step import step
from labctl.cli.terminal import print_stderr
from labctl.cli.tune import tune
from labctl.cli.up import up
from labctl.core.errors import InputError, LabError
from labctl.system.signals import handle_stop_signals


def _refuse_repeated_options(command: click.Command, context: click.Context, arguments: list[str]) -> None:
    """click would silently keep the last value."""
    try:
        _, rest, given = command.make_parser(click.Context(command, context)).parse_args(list(arguments))
    except click.UsageError:  # The command's own parsing reports it.
        return
    for option in given:
        if isinstance(option, click.Option) and not (option.multiple or option.is_flag) and given.count(option) > 1:
            raise InputError(f"{option.opts[-1]} is given more than once; keep one value")
    if isinstance(command, click.Group) and rest and (inner := command.get_command(context, rest[0])):
        _refuse_repeated_options(inner, context, rest[1:])


class _Labctl(click.Group):
    def resolve_command(
        self, context: click.Context, arguments: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(context, arguments)
        if command and not context.resilient_parsing:
            _refuse_repeated_options(command, context, rest)
        return name, command, rest

    def invoke(self, context: click.Context) -> Any:
        handle_stop_signals()
        try:
            return super().invoke(context)
        except LabError as error:
            print_stderr(f"Error: {error}")
            sys.exit(error.exit_status)


@click.group(cls=_Labctl, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="labctl")
def main() -> None:
    """Measure how fast a language model is served, and at what cost.

    \b
    Example:
      labctl bench --model HuggingFaceTB/SmolLM2-135M-Instruct --gpu local \\
        --rate 1,2,4
    """


for command in (
    init,
    up,
    status,
    open_ui,
    down,
    bench,
    estimate,
    size,
    tune,
    batch,
    api,
    serve,
    checkpoints.checkpoints_group,
    jobs_group,
    runs,
    report,
    import_results,
    step,
):
    main.add_command(command)
