"""The totals of a batch for each model. The field names are the keys of `--json` and of the HTTP API."""

from collections.abc import Sequence

from msgspec import Struct

from labctl.core.formatting import TextTable, figure, share
from labctl.core.matching import matches
from labctl.core.notation import short_name
from labctl.studies.batch.answer_store import BatchAttempt, Reply


class ModelTotals(Struct, kw_only=True):
    model: str
    gpu: str
    rows: int = 0
    answered: int = 0
    failed: int = 0
    # Rows with no prompt, which are not sent.
    empty: int = 0
    cut: int = 0
    # Of the answered rows: those that did not end normally, cut ones included, and those that are tool calls.
    warnings: int = 0
    tool_calls: int = 0
    # Of the failed rows: those where the request succeeded but gave no answer, such as only reasoning.
    withheld: int = 0
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    seconds: float | None = None
    output_tokens_per_s: float | None = None
    cost: float | None = None
    # Of the rows that have a prompt and an expected answer. One that failed does not match.
    expected: int = 0
    matched: int = 0
    match_share: float | None = None
    # Why the model stopped before its last row.
    error: str | None = None

    def add(self, reply: Reply, expected: str, match_rule: str) -> bool:
        """Counts one reply, and returns whether it matches the expected answer."""
        if reply.error:
            self.failed, self.withheld = self.failed + 1, self.withheld + reply.withheld
        else:
            self.answered, self.cut = self.answered + 1, self.cut + reply.cut
            self.warnings, self.tool_calls = self.warnings + bool(reply.problem), self.tool_calls + reply.tool_call
        if reply.withheld or not reply.error:
            self.input_tokens = _sum_if_known(self.input_tokens, reply.input_tokens)
            self.output_tokens = _sum_if_known(self.output_tokens, reply.output_tokens)
        if not expected.strip():
            return False
        is_match = not reply.error and matches(match_rule, reply.text, expected)
        self.expected, self.matched = self.expected + 1, self.matched + is_match
        return is_match

    def finish(self, rows: int, attempts: Sequence[BatchAttempt]) -> None:
        """Computes the remaining figures, after every reply was added."""
        self.rows, self.empty = rows, rows - self.answered - self.failed
        self.match_share = self.matched / self.expected if self.expected and self.answered else None
        seconds = until_s = 0.0
        for each in sorted(attempts, key=lambda each: each.began_s):  # Shards overlap in time, which counts once.
            seconds += max(0, each.began_s + each.seconds - max(until_s, each.began_s))
            until_s = max(until_s, each.began_s + each.seconds)
        self.seconds = seconds or None
        self.output_tokens_per_s = self.output_tokens / seconds if self.output_tokens and seconds else None
        if attempts and all(each.cost for each in attempts):
            self.cost = sum(each.cost or 0 for each in attempts)


class BatchResult(Struct):
    """The paths of the files that were written, and the totals."""

    output: str
    # None if no row failed.
    errors: str | None
    page: str
    models: list[ModelTotals]
    # None if every answer ended normally.
    warnings: str | None = None
    # False if no row was answered, and the output and the page of an earlier run were kept.
    written: bool = True


def totals_table(totals: Sequence[ModelTotals]) -> TextTable:
    short = [short_name(each.model) for each in totals]
    columns = {
        "model": [name if short.count(name) == 1 else each.model for name, each in zip(short, totals, strict=True)],
        **{name: [str(getattr(each, name)) for each in totals] for name in ("rows", "failed", "cut")},
        "tok in": [str(each.input_tokens or "-") for each in totals],
        "tok out": [str(each.output_tokens or "-") for each in totals],
        "time s": [figure(each.seconds) for each in totals],
        "tok/s": [figure(each.output_tokens_per_s) for each in totals],
    }
    if any(each.warnings > each.cut for each in totals):
        columns["warnings"] = [str(each.warnings) for each in totals]
    if any(each.cost for each in totals):
        columns["cost"] = [figure(each.cost) for each in totals]
    if any(each.expected for each in totals):
        columns["match"] = [share(each.match_share) for each in totals]
    return TextTable(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def _sum_if_known(total: int | None, more: int | None) -> int | None:
    return None if total is None or more is None else total + more
