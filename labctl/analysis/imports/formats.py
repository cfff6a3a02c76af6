"""The table of the formats that can be imported, and how their files are found."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from labctl.analysis.imports import aiperf_export, genaiperf_export, guidellm_report, sglang_bench, vllm_bench
from labctl.analysis.imports.imported_point import UnreadPoint, UnsupportedError
from labctl.core.errors import InputError
from labctl.core.redaction import clean
from labctl.store import run_folders

MAX_BYTES = 4 << 30
_HEAD_BYTES = 32 << 10
# A folder that holds one load or one repetition of a sweep, as the tools or users' shell loops name it.
_POINT_FOLDER = re.compile(
    r"(.*(concurrency|request_rate)|conc|rate|qps|rps|c|r|run|trial)[-_=]?(\d[\d.]*|inf)|profile_runs", re.IGNORECASE
)
# What a file of any content can raise while it is read or summarised.
READ_ERRORS = (
    UnsupportedError, OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError
)  # fmt: skip


@dataclass(frozen=True)
class ImportFormat:
    # The value of `Run.tool`.
    tool: str
    # The program and the versions of it that are read.
    title: str
    # It is called with the file's path and its first bytes.
    recognises: Callable[[Path, bytes], bool]
    points: Callable[[Path], Iterable[UnreadPoint]]
    one_file_per_sweep: bool = False

    def sweep_path(self, file: Path) -> Path:
        """The file or folder that holds all the points of the file's sweep."""
        if self.one_file_per_sweep:
            return file
        return next(folder for folder in file.parents if not _POINT_FOLDER.fullmatch(folder.name))

    def explain(self, error: Exception) -> str:
        if isinstance(error, UnsupportedError | OSError):
            return clean(str(error))
        if isinstance(error, json.JSONDecodeError | UnicodeDecodeError):
            return f"it is truncated or damaged ({error})"
        detail = f"it has no field {error}" if isinstance(error, KeyError) else str(error)[:200]
        return clean(f"its layout is not known ({detail}); labctl reads the results of {self.title}")


FORMATS = (
    ImportFormat("genai-perf", "genai-perf 0.0.11 to 0.0.16", genaiperf_export.recognises, genaiperf_export.points),
    ImportFormat("aiperf", "AIPerf 0.1 to 0.13", aiperf_export.recognises, aiperf_export.points),
    ImportFormat(
        "guidellm", "GuideLLM 0.1 to 0.8", guidellm_report.recognises, guidellm_report.points, one_file_per_sweep=True
    ),
    ImportFormat(
        "vllm-bench",
        "vllm bench serve and benchmark_serving.py of vLLM 0.7 to 0.36",
        vllm_bench.recognises,
        vllm_bench.points,
    ),
    ImportFormat("sglang-bench", "bench_serving of SGLang 0.4 to 1.0", sglang_bench.recognises, sglang_bench.points),
)


def find(paths: Sequence[Path]) -> dict[Path, ImportFormat]:
    """The result files at or under `paths`."""
    files: dict[Path, ImportFormat] = {}
    for path in paths:
        if not path.exists():
            raise InputError(f"there is no file or folder {path}")
        files |= {file: file_format for file in _candidates(path) if (file_format := _format_of(file))}
    if not files:
        titles = "; ".join(each.title for each in FORMATS)
        raise InputError(f"no result files were found there. labctl reads the JSON output of: {titles}")
    return files


def points(file: Path, file_format: ImportFormat) -> list[UnreadPoint]:
    if file.stat().st_size > MAX_BYTES:
        raise UnsupportedError(f"it is over the limit of {MAX_BYTES >> 30} GiB")
    return list(file_format.points(file))


def _candidates(path: Path) -> list[Path]:
    """Leaves out labctl's own runs, which contain the files of the load tools that they used."""
    if not path.is_dir():
        return [path.resolve()]
    runs = {manifest.parent for manifest in path.rglob(run_folders.MANIFEST) if (manifest.parent / "records").is_dir()}
    return sorted(file.resolve() for file in path.rglob("*.json*") if file.is_file() and runs.isdisjoint(file.parents))


def _format_of(file: Path) -> ImportFormat | None:
    if file.name in ("inputs.json", run_folders.MANIFEST):
        return None
    head = b""
    with contextlib.suppress(OSError), file.open("rb") as opened:
        head = opened.read(_HEAD_BYTES).lstrip()
    return next((each for each in FORMATS if each.recognises(file, head)), None)
