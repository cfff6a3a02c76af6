"""Reads Parquet files."""

import dataclasses
from pathlib import Path
from typing import Any

from labctl.core.errors import InputError
from labctl.files.rows import NumberedRows
from labctl.files.text import FileLimits, check_size, too_large, too_many_entries

_BATCH_ROWS = 256


def read_parquet(path: Path, limits: FileLimits) -> NumberedRows:
    """Yields the header and then each row, with its number."""
    import pyarrow.parquet

    check_size(path, limits.max_bytes)
    limits = dataclasses.replace(limits, max_entries=limits.max_entries or limits.max_lines)
    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            if limits.max_entries and file.metadata.num_rows > limits.max_entries:
                raise too_many_entries(path, limits)
            yield 0, file.schema_arrow.names
            number = unpacked_bytes = 0
            for batch in file.iter_batches(_BATCH_ROWS):
                if (unpacked_bytes := unpacked_bytes + batch.nbytes) > limits.max_bytes:
                    raise too_large(path, limits.max_bytes)
                columns = [
                    _without_null_keys(column.to_pylist()) if column.type.num_fields else column.to_pylist()
                    for column in batch.columns
                ]
                for cells in zip(*columns, strict=True):
                    number += 1
                    yield number, list(cells)
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"cannot read {path} as a Parquet file: {error}") from error


def _without_null_keys(value: Any) -> Any:
    """Parquet gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_null_keys(each) for key, each in value.items() if each is not None}
    return [_without_null_keys(each) for each in value] if isinstance(value, list) else value
