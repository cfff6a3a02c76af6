"""Writes and reads a point's records and telemetry as Parquet files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from labctl.core.records import Record
from labctl.files.atomic import replacing
from labctl.metrics.columns import Floats, Timings
from labctl.metrics.telemetry import TelemetrySample

_TYPES = {
    float: pa.float64(),
    int: pa.int64(),
    bool: pa.bool_(),
    str: pa.string(),
    bytes: pa.list_(pa.float32()),
}
_RECORDS = pa.schema(
    (name, _TYPES[getattr(kind, "__args__", [kind])[0]]) for name, kind in Record.__annotations__.items()
)
_SAMPLES = pa.schema((name, _TYPES[kind]) for name, kind in TelemetrySample.__annotations__.items())
# Records are written in groups of this size, to limit the memory that a large point needs.
_GROUP_ROWS = 2048


def records_path(run_folder: Path, point: int) -> Path:
    return run_folder / "records" / f"{point:03}.parquet"


def telemetry_path(run_folder: Path, point: int) -> Path:
    return run_folder / "telemetry" / f"{point:03}.parquet"


def write_records(path: Path, records: Sequence[Record]) -> None:
    with replacing(path) as temporary, _writer(temporary, _RECORDS) as writer:
        for first in range(0, len(records), _GROUP_ROWS):
            rows = list(map(msgspec.structs.asdict, records[first : first + _GROUP_ROWS]))
            gaps, index = _gaps([row.pop("gaps_s") for row in rows]), _RECORDS.get_field_index("gaps_s")
            writer.write_table(_table(rows, _RECORDS.remove(index)).add_column(index, _RECORDS.field(index), gaps))


def write_samples(path: Path, samples: Sequence[TelemetrySample]) -> None:
    with replacing(path) as temporary, _writer(temporary, _SAMPLES) as writer:
        writer.write_table(_table([sample._asdict() for sample in samples], _SAMPLES))


def read_table(path: Path, columns: Sequence[str] | None = None) -> pa.Table:
    """By default it reads every column except `gaps_s`, which takes up most of a file."""
    with pq.ParquetFile(path) as file:
        return file.read(columns or [name for name in file.schema_arrow.names if name != "gaps_s"], use_threads=False)


def read_records(path: Path, count: int) -> list[Record]:
    """The first `count` records, with the times of their chunks. The rest of the file is not read."""
    with pq.ParquetFile(path) as file:
        batch = next(file.iter_batches(count, use_threads=False))
    gaps_s = np.from_dlpack(batch["gaps_s"].values)  # `to_numpy` would import pandas.
    packed = (each.tobytes() for each in np.split(gaps_s, batch["gaps_s"].offsets.to_pylist()[1:-1]))
    rows = batch.select([name for name in batch.schema.names if name in _RECORDS.names and name != "gaps_s"])
    return [Record(**row, gaps_s=gaps) for row, gaps in zip(rows.to_pylist(), packed, strict=True)]


def timings(table: pa.Table) -> Timings:
    def column(field: str) -> Floats:
        """Records that an earlier release wrote lack some columns."""
        if field not in table.column_names:
            return np.full(len(table), np.nan)
        return np.asarray(table[field].to_numpy(), dtype=np.float64)

    return Timings(table["cause"].is_null().to_numpy(), column)


def read_timings(path: Path) -> Timings:
    return timings(read_table(path, Timings.FIELDS))


def read_samples(path: Path) -> list[TelemetrySample]:
    return [TelemetrySample(**row) for row in read_table(path).to_pylist() if row["value"] is not None]


def _writer(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    return pq.ParquetWriter(path, schema, compression="zstd", use_dictionary=False)


def _table(rows: Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    """Converts through JSON, because pyarrow's own conversion imports pandas, which is slow to load."""
    lines = msgspec.json.Encoder(enc_hook=lambda number: number.item()).encode_lines(rows)
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines))
    return pyarrow.json.read_json(pa.BufferReader(lines), options, pyarrow.json.ParseOptions(explicit_schema=schema))


def _gaps(packed: Sequence[bytes]) -> pa.Array:
    ends = (np.cumsum([0, *map(len, packed)]) // 4).astype(np.int32)
    values = pa.Array.from_buffers(pa.float32(), int(ends[-1]), [None, pa.py_buffer(b"".join(packed))])
    return pa.Array.from_buffers(_TYPES[bytes], len(packed), [None, pa.py_buffer(ends)], children=[values])
