"""The spec's fields as options. They carry text only: `core.spec` does all the parsing and checking."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from labctl.cli.helps import OWN_HEADINGS, OWN_WORDING, SPEC_OPTIONS, WORDS
from labctl.core.errors import InputError
from labctl.spec import studies

if TYPE_CHECKING:
    from labctl.spec.spec import Spec

F = TypeVar("F", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")
detach_option = click.option("--detach", is_flag=True, help="On the cluster: print the benchmark's name, and leave it.")
results_option = click.option("--results", metavar="DIR", help="The store. [LABCTL_RESULTS, else ./results]")
lab_option = click.option(
    "--lab",
    "lab_file",
    type=Path,
    default="lab.yaml",
    envvar="LABCTL_LAB",
    metavar="FILE",
    help="The lab's description. [LABCTL_LAB, else ./lab.yaml]",
)


def selection_options(command: F) -> F:
    """Which stored runs are meant."""
    for add in (
        results_option,
        click.option("--until", metavar="DATE", help="Only runs begun up to this day or time, in UTC."),
        click.option("--since", metavar="DATE", help="Only runs begun from this day or time, such as 2027-01-31."),
        click.option("--tag", multiple=True, help="Only runs with this tag. Repeatable."),
        click.option("--gpu", multiple=True, metavar="G,G", help="Only runs on these, such as l4, local or url."),
        click.option("--model", multiple=True, help="Only runs whose model's name holds this. Repeatable."),
        click.argument("ids", nargs=-1, metavar="[RUN]..."),
    ):
        command = add(command)
    return command


def _completions(context: click.Context, option: click.Parameter, typed: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    from labctl.core.gpus import CATALOG

    if option.name in ("model", "adapter", "tokenizer") or option.metavar in ("FILE", "DIR"):
        return [CompletionItem(typed, type="file")]
    before, comma, last = typed.rpartition(",")
    words = {**WORDS, "gpu": ("local", *CATALOG)}.get(str(option.name), ())
    return [before + comma + word for word in words if word.startswith(last)]


class _SpecOption(click.Option):
    def __init__(self, *names: Any, heading: str, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.heading = heading


def spec_options(study: str, without: tuple[str, ...] = ()) -> Callable[[F], F]:
    def add(command: F) -> F:
        command = click.option(
            "-f", "--file", type=Path, metavar="FILE", help="Read options from YAML; those given here win."
        )(command)
        for heading, options in reversed(SPEC_OPTIONS.items()):
            for name, metavar, text in reversed(options):
                flag = name.removesuffix("+")
                if flag in without or not studies.takes(study, flag.replace("-", "_")):
                    continue
                own_heading, own_text = OWN_WORDING.get(
                    (study, flag), (OWN_HEADINGS.get((study, heading), heading), text)
                )
                shape = {
                    "multiple": flag != name,
                    "metavar": metavar,
                    "is_flag": not metavar,
                    "shell_complete": _completions,
                }
                command = click.option(
                    f"--{flag}", cls=_SpecOption, heading=own_heading, default=None, help=own_text, **shape
                )(command)
        return command

    return add


def spec_from(study: str, options: dict[str, Any], detach: bool = False) -> "Spec":
    from labctl.spec.spec import parse_spec

    given, fields = {name: value for name, value in options.items() if value not in (None, ())}, None
    if file := given.pop("file", None):
        from labctl.spec.spec_file import read_spec_file

        fields = read_spec_file(file)
    if "space" in given:
        from labctl.spec.spec_file import read_space

        given["space"] = read_space(given["space"])
    spec = parse_spec(given | {"study": study}, fields)
    if detach and not spec.on_cluster:
        raise InputError("--detach applies only on the cluster")
    if not any("@" in name for name in (*spec.model, spec.adapter or "")):
        return spec
    from labctl.checkpoints.folders import expand

    if len(adapters := expand([spec.adapter] if spec.adapter else [])) > 1:
        raise InputError("--adapter takes one checkpoint; give several as --model, and each finds its base")
    return parse_spec(
        given | {"study": study, "model": expand(spec.model), "adapter": next(iter(adapters), None)}, fields
    )


class SpecCommand(click.Command):
    """Lists its options under their headings."""

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, options in itertools.groupby(self.get_params(context), lambda p: getattr(p, "heading", "Other")):
            with formatter.section(heading):
                formatter.write_dl([row for option in options if (row := option.get_help_record(context))])
