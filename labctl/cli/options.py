"""Turns a study's spec into the options of its command. They carry only text, which the spec parses."""

import itertools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import click

from labctl.core.errors import InputError
from labctl.core.notation import flag
from labctl.spec.base import Option, Section, Spec
from labctl.spec.target import EngineOptions

F = TypeVar("F", bound=Callable[..., Any])
S = TypeVar("S", bound=Spec)

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")
dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Check the options and files, and print the plan or the Workflow."
)
detach_option = click.option(
    "--detach", is_flag=True, help="On the cluster: print the benchmark's name and exit, while it keeps running."
)
results_option = click.option("--results", metavar="DIR", help="The results folder. [LABCTL_RESULTS, else ./results]")
lab_option = click.option(
    "--lab",
    "lab_file",
    type=Path,
    default="lab.yaml",
    envvar="LABCTL_LAB",
    metavar="FILE",
    help="The lab file. [LABCTL_LAB, else ./lab.yaml]",
)


def selection_options(command: F) -> F:
    """Options that select stored runs."""
    for add in (
        results_option,
        click.option("--until", metavar="DATE", help="Only runs started up to this day or time, in UTC."),
        click.option("--since", metavar="DATE", help="Only runs started from this day or time, such as 2027-01-31."),
        click.option("--tag", multiple=True, help="Only runs with this tag. Repeatable."),
        click.option("--gpu", multiple=True, metavar="G,G", help="Only runs on these, such as l4, local or url."),
        click.option("--model", multiple=True, help="Only runs whose model's name contains this. Repeatable."),
        click.argument("ids", nargs=-1, metavar="[RUN]..."),
    ):
        command = add(command)
    return command


class _SpecOption(click.Option):
    def __init__(self, name: str, option: Option) -> None:
        shape = {"multiple": option.repeatable, "metavar": option.metavar, "is_flag": not option.metavar}
        super().__init__([flag(name)], default=None, help=option.help, **shape)  # type: ignore[arg-type]
        self.section, self._choices = option.section, option.choices

    def shell_complete(self, context: click.Context, typed: str) -> list[Any]:
        from click.shell_completion import CompletionItem

        if self.metavar in ("FILE", "DIR", "MODEL", "PATH|ID"):
            return [CompletionItem(typed, type="file")]
        before, comma, last = typed.rpartition(",")
        return [CompletionItem(before + comma + word) for word in self._choices if word.startswith(last)]


class _StudyCommand(click.Command):
    """Lists its options under their headings."""

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        def heading(option: click.Parameter) -> str:
            return option.section.value if isinstance(option, _SpecOption) else "Other"

        for title, options in itertools.groupby(self.get_params(context), heading):
            with formatter.section(title):
                formatter.write_dl([row for option in options if (row := option.get_help_record(context))])


def study_command(study: type[Spec], without: Collection[str] = ()) -> Callable[[Callable[..., None]], click.Command]:
    """Like `click.command`, with an option for each of the study's fields, and -f."""
    options = sorted(study.options().items(), key=lambda each: list(Section).index(each[1].section))
    file = click.Option(
        ["-f", "--file"], type=Path, metavar="FILE", help="Read options from YAML; those given here win."
    )
    return click.command(
        cls=_StudyCommand, params=[*(_SpecOption(*each) for each in options if each[0] not in without), file]
    )


def spec_from(study: type[S], options: dict[str, Any], detach: bool = False) -> S:
    from labctl.studies.study_table import parse_spec

    given, fields = {name: value for name, value in options.items() if value not in (None, ())}, None
    if file := given.pop("file", None):
        from labctl.spec.spec_file import read_spec_file

        fields = read_spec_file(file)
    if "space" in given:
        from labctl.spec.spec_file import read_space

        given["space"] = read_space(given["space"])
    spec = parse_spec(study, given, fields)
    if detach and not (isinstance(spec, EngineOptions) and spec.on_cluster):
        raise InputError("--detach applies only on the cluster")
    return _with_checkpoints_expanded(spec)


def _with_checkpoints_expanded(spec: S) -> S:
    """Replaces selectors such as DIR@latest by the checkpoints that they select."""
    models, adapter = vars(spec)["model"], vars(spec).get("adapter")
    if not any("@" in name for name in (*models, adapter or "")):
        return spec
    from labctl.checkpoints.folders import expand

    if not adapter:
        return spec.changed(model=expand(models))
    if len(adapters := expand([adapter])) > 1:
        raise InputError("--adapter takes one checkpoint; give several as --model, and each finds its base model")
    return spec.changed(model=expand(models), adapter=adapters[0])
