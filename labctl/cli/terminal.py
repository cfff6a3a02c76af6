"""Plain output: JSON on standard output, messages on standard error."""

import contextlib
from collections.abc import Mapping

import click

force_option = click.option(
    "--force", is_flag=True, help="Replace an output file that labctl did not write, or that was edited since."
)


def printable(text: str) -> str:
    from labctl.core import redaction

    return redaction.without_escapes(text)


def print_stderr(message: str) -> None:
    from labctl.core import redaction

    with contextlib.suppress(OSError):  # A closed terminal must not cost the results.
        click.echo(redaction.clean(message), err=True)


def print_json(document: object) -> None:
    import msgspec

    click.echo(msgspec.json.format(msgspec.json.encode(document)))


def print_fields(fields: Mapping[str, object]) -> None:
    click.echo(printable("\n".join(f"{name.capitalize():<9} {value}" for name, value in fields.items())))
