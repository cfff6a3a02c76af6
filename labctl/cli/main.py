"""The `labctl` command, and the one place where errors become messages and exit statuses."""

import importlib
import sys
from collections import UserDict
from typing import Any

import click

from labctl import __version__
from labctl.core.errors import InputError, LabError

# For each command: its module in this package, and its line in `labctl --help`. The module holds the command under the
# module's own name, and is imported only when that command is used. A command without a line is hidden.
COMMANDS = {
    "api": ("api", "Accept batches over HTTP."),
    "batch": ("batch", "Run a file of prompts through a list of models."),
    "bench": ("bench", "Measure each model at each load, and store the results."),
    "calibrate": ("calibrate", "Load an engine for two minutes, and fit a model of it."),
    "checkpoints": ("checkpoints", "List, pick, annotate and prune fine-tuned checkpoints."),
    "down": ("down", "Download the results, then remove the lab."),
    "estimate": ("estimate", "Estimate, without a GPU, what fits and how fast it will be."),
    "import": ("import_results", "Import the results of other load tools."),
    "init": ("init", "Write a lab.yaml."),
    "jobs": ("jobs", "List, follow, cancel and rerun benchmarks on the cluster."),
    "open": ("open_ui", "Open the web UI of Argo, Jupyter or Grafana."),
    "quality": ("quality", "Measure how far each variant's output departs from the first's."),
    "report": ("report", "Report which GPU carries what load, at what cost."),
    "runs": ("runs", "List the stored runs, or show some of them."),
    "serve": ("serve", "Keep one engine running, and print its address."),
    "size": ("size", "Find each GPU's capacity under an SLO, and recommend one."),
    "status": ("status", "Show the lab's components, GPU nodes, engines and cost."),
    "step": ("step", None),
    "tune": ("tune", "Find the engine's best settings under an SLO."),
    "up": ("up", "Create or update the lab that lab.yaml describes."),
}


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


class _LazyCommands(UserDict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        module, _ = self.data[name]
        return getattr(importlib.import_module(f"labctl.cli.{module}"), module)


class _Labctl(click.Group):
    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, line) for name, (_, line) in sorted(COMMANDS.items()) if line])

    def resolve_command(
        self, context: click.Context, arguments: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(context, arguments)
        if command and not context.resilient_parsing:
            _refuse_repeated_options(command, context, rest)
        return name, command, rest

    def invoke(self, context: click.Context) -> Any:
        from labctl.system.signals import handle_stop_signals

        handle_stop_signals()
        try:
            return super().invoke(context)
        except LabError as error:
            from labctl.cli.terminal import print_stderr

            print_stderr(f"Error: {error}")
            sys.exit(error.exit_status)


@click.group(
    cls=_Labctl,
    commands=_LazyCommands(COMMANDS),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="labctl")
def main() -> None:
    """Measure how fast a language model is served, and at what cost.

    \b
    Example:
      labctl bench --model HuggingFaceTB/SmolLM2-135M-Instruct --gpu local \\
        --rate 1,2,4
    """
