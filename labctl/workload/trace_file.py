"""Reads recorded traffic in the formats of Azure, Mooncake, Qwen-Bailian and BurstGPT."""

import re
from array import array
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from labctl.core.errors import InputError
from labctl.files import rows
from labctl.files.headers import ExpectedHeader
from labctl.files.table_reader import TableFile
from labctl.files.text import FileLimits
from labctl.spec.value_types import MAX_REQUESTS, MAX_TOKENS
from labctl.workload import trace_timestamps
from labctl.workload.conversations import BLOCK_TOKENS, Trace

_LIMITS = FileLimits(max_bytes=1 << 30, max_entries=MAX_REQUESTS, entries="requests")


class _TraceFormat(NamedTuple):
    # The columns of the input and output lengths, and any other that only this format has.
    columns: tuple[str, ...]
    # The unit of the timestamps, in seconds. None if they are dates.
    unit_s: float | None
    block_tokens: int = BLOCK_TOKENS


_MOONCAKE = _TraceFormat(("inputlength", "outputlength"), 0.001)
_FORMATS = (
    _TraceFormat(("contexttokens", "generatedtokens"), None),
    _TraceFormat(("inputlength", "outputlength", "chatid", "parentchatid"), 1.0, block_tokens=16),
    _MOONCAKE,
    _TraceFormat(("requesttokens", "responsetokens"), 1.0),
)
# A column with one of the last two names states its own unit.
_TIME_COLUMNS = {"timestamp": None, "timestamps": 1.0, "timestampms": 0.001}
_EXPECTED_COLUMNS = (
    "TIMESTAMP, ContextTokens, GeneratedTokens (Azure); timestamp, input_length, output_length (Mooncake, Bailian); "
    "or Timestamp, Request tokens, Response tokens (BurstGPT)"
)


class _TraceLayout(NamedTuple):
    """A format, with its column names as they are written in one file."""

    format: _TraceFormat
    time: str
    input: str
    output: str
    blocks: str


def read_trace(path: Path, encoding: str = "utf-8", note: Callable[[str], None] = lambda _: None) -> Trace:
    """Rows with no input or no output are left out: that is how BurstGPT marks a failed request."""
    expected_header = ExpectedHeader(lambda names: _layout(names) is not None, f"the columns {_EXPECTED_COLUMNS}")
    first = layout = keys = None
    stamps: list[str] = []
    inputs, outputs, failed = array("l"), array("l"), 0
    blocks: list[Sequence[int]] = []
    for where, row in TableFile(path, encoding, _LIMITS).records(expected_header):
        if not isinstance(row, dict):
            raise InputError(f"{where} does not have the columns {_EXPECTED_COLUMNS}")
        if row.keys() != keys:
            keys, layout = row.keys(), _layout(row)
            first = first or layout
            if (
                first
                and layout
                and (first.format, rows.normalize_name(first.time)) != (layout.format, rows.normalize_name(layout.time))
            ):
                raise InputError(f"{where} is in a different trace format from the rows before it; split the file")
        if not layout:
            raise InputError(f"{where} does not have the columns {_EXPECTED_COLUMNS}")
        input_tokens, output_tokens = (
            rows.parse_count(row[layout.input], where),
            rows.parse_count(row[layout.output], where),
        )
        if input_tokens > MAX_TOKENS or output_tokens > MAX_TOKENS:
            raise InputError(f"{where} is over the limit of {MAX_TOKENS:,} tokens")
        if input_tokens and output_tokens:
            stamps.append(str(row[layout.time]).strip())
            inputs.append(input_tokens)
            outputs.append(output_tokens)
            blocks.append(_blocks(row.get(layout.blocks), where))
        else:
            failed += 1
    if not first or not stamps:
        raise InputError(f"{path} holds no requests")
    if failed:
        note(f"Left out {failed:,} request(s) of the trace with 0 input or output tokens, which marks a failure.")
    block_tokens = _block_tokens(inputs, blocks, first.format.block_tokens)
    if block_tokens != first.format.block_tokens:
        note(f"Judging by the trace's lengths, each of its hash_ids stands for {block_tokens} tokens.")
    times_s = _times_s(stamps, first, path)
    order = sorted(range(len(stamps)), key=times_s.__getitem__)
    return Trace(
        offsets_s=array("d", (round(times_s[row] - times_s[order[0]], 6) for row in order)),
        input_tokens=array("l", (inputs[row] for row in order)),
        output_tokens=array("l", (outputs[row] for row in order)),
        blocks=[blocks[row] for row in order] if any(blocks) else (),
        block_tokens=block_tokens,
    )


def _layout(keys: Collection[str]) -> _TraceLayout | None:
    by_name = {rows.normalize_name(key): key for key in keys}
    time = next((by_name[name] for name in _TIME_COLUMNS if name in by_name), None)
    # Without its underscore, timestamp_s would be a plural that says nothing about the unit.
    if not time or time.strip().lower() == "timestamps":
        return None
    for each in _FORMATS:
        if all(name in by_name for name in each.columns):
            input_, output = (by_name[name] for name in each.columns[:2])
            return _TraceLayout(each, time, input_, output, by_name.get("hashids", "hash_ids"))
    return None


def _blocks(ids: Any, where: str) -> Sequence[int]:
    if not ids:
        return ()
    return [rows.parse_count(id_, where) for id_ in (ids if isinstance(ids, list) else re.findall(r"\d+", str(ids)))]


def _block_tokens(inputs: Sequence[int], blocks: Sequence[Sequence[int]], usual: int) -> int:
    """The format's block size, unless the prompts are too short to have that many blocks of it."""
    counts = {(length, len(ids)) for length, ids in zip(inputs, blocks, strict=True) if ids}
    if all((count - 1) * usual <= length for length, count in counts):
        return usual
    for size in (256, 128, 64, 32, 16, 8):
        if all(length // size <= count <= length // size + 1 for length, count in counts):
            return size
    # Extra ids do no harm. They occur when a trace's lengths were clipped later.
    return usual


def _times_s(stamps: Sequence[str], layout: _TraceLayout, path: Path) -> list[float]:
    stated_unit_s = _TIME_COLUMNS[rows.normalize_name(layout.time)]
    if not (unit_s := stated_unit_s or layout.format.unit_s) or not trace_timestamps.are_numbers(stamps):
        return trace_timestamps.read_dates(stamps, path)
    numbers = trace_timestamps.read_numbers(stamps, path)
    if layout.format is _MOONCAKE and not stated_unit_s and _look_like_seconds(numbers):
        span = max(numbers) - min(numbers)
        raise InputError(
            f"{path}: Mooncake's timestamps are milliseconds, but these look like seconds: the {len(numbers):,} "
            f"requests would arrive within {span / 1000:,.3f} s instead of {span:,.1f} s. "
            f"Rename `{layout.time}` to `timestamp_s` for seconds, or to `timestamp_ms` for milliseconds"
        )
    return [number * unit_s for number in numbers]


def _look_like_seconds(numbers: Sequence[float]) -> bool:
    """Unix time in seconds, or steps so small that as milliseconds they would be an unusually high rate."""
    if len(distinct := set(numbers)) < 2:
        return False
    mean_step = (max(distinct) - min(distinct)) / (len(distinct) - 1)
    if 1.5e9 < min(distinct) < 2.5e9:
        return True
    if all(number.is_integer() for number in distinct):
        return mean_step < 2 and len(distinct) >= 5
    return mean_step < 50
