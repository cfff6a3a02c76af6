"""genai-perf's profile_export.json, with the settings from the summary beside it."""

import contextlib
import json
from functools import partial
from pathlib import Path
from typing import Any

from labctl.analysis.imports.imported_point import (
    NOT_STREAMED,
    ImportedPoint,
    UnreadPoint,
    UnsupportedError,
    measured_rate,
    unread_points,
)
from labctl.core.request_kinds import kind_of_body
from labctl.core.results import Load
from labctl.measure.tools import genaiperf

_SUMMARY_SUFFIX = "_genai_perf.json"


def recognises(file: Path, head: bytes) -> bool:
    if file.name.endswith(_SUMMARY_SUFFIX):  # It is accepted only to report that its export is missing.
        return not file.with_name(file.name.removesuffix(_SUMMARY_SUFFIX) + ".json").exists()
    return file.name == "profile_export.json" or (b'"experiments"' in head and b'"experiment"' in head)


def points(file: Path) -> list[UnreadPoint]:
    if file.name.endswith(_SUMMARY_SUFFIX):
        raise UnsupportedError("it is only genai-perf's summary; put the profile_export.json of that run beside it")
    return unread_points(file, [partial(_read, experiment, file) for experiment in genaiperf.experiments(file)])


def _read(experiment: genaiperf.PerfAnalyzerExperiment, file: Path) -> ImportedPoint:
    if not experiment.requests:
        raise UnsupportedError("it holds no requests")
    first = next(rest := genaiperf.requests_of(experiment))
    if not first.payload.get("stream"):
        raise UnsupportedError(NOT_STREAMED)
    mode, value = experiment.experiment["mode"], experiment.experiment["value"]
    sent_s = [each.timestamp / 1e9 for each in experiment.requests]
    is_concurrency = mode == "concurrency" and value
    load = Load(concurrency=int(value)) if is_concurrency else Load(rate=float(value or measured_rate(sent_s)))
    imported = ImportedPoint(
        first.payload["model"], load, min(sent_s), [first.finished(), *(each.finished() for each in rest)]
    )
    imported.spec["endpoint"] = kind_of_body(first.payload).name
    # The summary is optional: genai-perf writes it last, and sometimes fails before that.
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads(file.with_name(file.stem + _SUMMARY_SUFFIX).read_bytes())
        _add_settings(imported, summary["input_config"])
    return imported


def _add_settings(imported: ImportedPoint, config: dict[str, Any]) -> None:
    if "input" in config:
        inputs, imported.tokenizer = config["input"], config["tokenizer"]["name"]
        prompts = inputs["file"] or inputs.get("payload_file")
        lengths = {"input": inputs["synthetic_tokens"], "output": inputs["output_tokens"]}
    else:  # Older versions list their options flat, and leave out the name of the input file.
        imported.tokenizer = config["tokenizer"]
        prompts = None if config.get("prompt_source", "synthetic") == "synthetic" else "an input file"
        lengths = {
            side: {part: config[f"{name}_tokens_{part}"] for part in ("mean", "stddev")}
            for side, name in (("input", "synthetic_input"), ("output", "output"))
        }
    if prompts:
        imported.spec["prompts"] = prompts
        del lengths["input"]
    for side, length in lengths.items():
        if (length["mean"] or 0) > 0:  # Unset is 0 or -1.
            imported.spec |= {f"{side}_tokens": length["mean"], f"{side}_stddev": length["stddev"]}
