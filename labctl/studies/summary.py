"""What a study found, as text and a table. The commands and every format of report show these."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from labctl.core.formatting import TextTable
from labctl.core.notation import milliseconds, text_of
from labctl.spec.load import Targets


class StudySummary(NamedTuple):
    title: str
    # The answer, then what the reader must know to trust it.
    lines: list[str]
    table: TextTable
    # For figures that would make one table too wide.
    more_tables: Sequence[TextTable] = ()

    @property
    def tables(self) -> list[TextTable]:
        return [self.table, *self.more_tables]


def setting_texts(settings: Mapping[str, Any]) -> list[str]:
    """Each as --set takes it."""
    return [f"{name}={text_of(value)}" for name, value in settings.items()]


def slo_text(targets: Targets) -> str:
    limits = ", ".join(f"{name} ≤ {milliseconds(limit_s)}" for name, limit_s in targets.slo.items())
    return f"{targets.percentile:g}% of requests within {limits}"
