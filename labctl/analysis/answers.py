"""The content of a report, as plain text and tables. The terminal, HTML and Markdown only format it."""

import json
import shlex
from pathlib import PurePosixPath
from typing import Any

import msgspec

from labctl.analysis import conclusions
from labctl.analysis.comparisons import Comparison
from labctl.analysis.loaded_runs import RunPoint
from labctl.core.formatting import TextTable, figure, share, verdict
from labctl.core.notation import flag, listed
from labctl.core.point_figures import generates, tokens_per_s
from labctl.core.results import Run
from labctl.studies.study_table import STUDIES, spec_of

# On the cluster, a spec names the copies of the user's files, which are in this folder.
_UPLOADS = "/work/.labctl/inputs/"


def answer(comparison: Comparison) -> list[str]:
    """Returns the winner, and then what the reader must know to trust that result."""
    return [conclusions.headline(comparison), *conclusions.qualifications(comparison)]


def ranking(comparison: Comparison) -> TextTable:
    names, rates = _latencies(comparison), _rate_headers(comparison)
    header = [comparison.series_heading, "carries", *rates, *(f"{name.upper()} p95" for name in names), "cost/Mtok"]
    if comparison.rate:
        header = [*header[:3], *header[2 + len(rates) : -1], "replicas", "cost/month"]
    rows = []
    for series, best in comparison.ranking:
        cells = _cells(best, names) if best else [conclusions.why_no_load(comparison, series)]
        if serving := comparison.serving(best):
            cells = [*cells[:2], *cells[1 + len(rates) : -1], str(serving.replicas), figure(serving.cost_per_month)]
        rows.append([series.label, *cells, *["-"] * (len(header) - 1 - len(cells))])
    return TextTable(header, rows, (0, 1))


def _rate_headers(comparison: Comparison) -> list[str]:
    return ["req/s", "tok/s"] if generates(each.point for each in comparison.entries) else ["req/s", "texts/s", "tok/s"]


def _latencies(comparison: Comparison) -> list[str]:
    """TTFT and TPOT, and any other that the SLO limits. Requests that generate nothing have only e2e."""
    if not generates(each.point for each in comparison.entries):
        return ["e2e"]
    return [name for name in ("ttft", "ttfat", "tpot", "e2e") if name in ("ttft", "tpot", *comparison.slo)]


def _cells(entry: RunPoint, names: list[str]) -> list[str]:
    point = entry.point
    latencies = [
        figure(point.figure(f"{name}_ms.p95")) + ("*" if f"{name}_ms.p95" in point.unsupported else "")
        for name in names
    ]
    texts = [] if generates([point]) else [point.texts_per_s]
    *rates, cost = (
        figure(value if point.steady else None)
        for value in (point.requests_per_s, *texts, tokens_per_s(point), point.cost_per_mtok)
    )
    return [str(point.load), *rates, *latencies, cost]


def points(comparison: Comparison) -> TextTable:
    """Lists every point, including those that a later run has replaced."""
    rows, names = [], _latencies(comparison)
    for series in comparison.series:
        for entry in sorted(series.entries, key=lambda entry: entry.point.load.value):
            point = (
                entry.point
                if comparison.slo
                else msgspec.structs.replace(entry.point, slo_met=None, slo_attainment=None)
            )
            replaced = point.valid and not any(entry is each for each in series.curve)
            status = verdict(point, bool(comparison.slo)) + (", since rerun" if replaced else "")
            status += ", overruled" if not replaced and comparison.standings[series.label].overrules(entry) else ""
            status += ", nonsense output" if entry.run.output_check_failed else ""
            cells = _cells(entry, names)
            rows.append([series.label, *cells, share(point.slo_attainment), str(point.failed), status, entry.run.id])
    header = [
        comparison.series_heading,
        "load",
        *_rate_headers(comparison),
        *(f"{name.upper()} p95" for name in names),
        "cost/Mtok",
    ]
    header += ["in SLO", "failed", "verdict", "run"]
    return TextTable(header, rows, (0, 1, len(header) - 2, len(header) - 1))


def remarks_table(comparison: Comparison) -> TextTable:
    """Lists the failures, problems and warnings of every point."""
    rows = []
    for series in comparison.series:
        for _, _, point in series.entries:
            remarks = [(f"{each.count} failed: {cause}", each.message) for cause, each in point.failures.items()]
            remarks += [("not valid", each) for each in point.problems] + [("warning", each) for each in point.warnings]
            rows += [[series.label, str(point.load), *each] for each in remarks]
    return TextTable([comparison.series_heading, "load", "what", "message"], rows, (0, 1, 2, 3))


def command(run: Run) -> str:
    """Returns the command that reproduces the run. With the seed, it sends exactly the same prompts."""
    if run.imported_from:
        return shlex.join(["labctl", "import", run.imported_from, f"--gpu={run.gpu}"])
    spec = spec_of(run)
    study = STUDIES[spec.command]
    words, defaults = ["labctl", study.name], study.defaults()
    fields: dict[str, Any] = {"model": spec.model or [run.model]} | spec.as_file(study.options().keys() - {"model"})
    fields |= {"seed": run.seed} if "seed" in study.options() else {}
    for name, value in fields.items():
        if value in (defaults[name], None, [], {}):
            continue
        if name in ("prompts", "trace", "ca_cert") and value.startswith(_UPLOADS):
            value = PurePosixPath(value).name
        if value is True:
            words.append(flag(name))
            continue
        for text in _option_values(name, value):
            words += [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]
    return shlex.join(words)


def _option_values(name: str, value: Any) -> list[str]:
    if name == "header":
        return [f"{key}: {each}" for key, each in value.items()]
    if name == "space":
        return [json.dumps(value)]
    if name in ("set", "body"):
        return [f"{key}={json.dumps(each)}" for key, each in value.items()]
    if name in ("model", "tool_arg"):
        return list(value)
    items = [f"{key}={each}" for key, each in value.items()] if isinstance(value, dict) else listed(value)
    return [",".join(f"{item:.15g}" if isinstance(item, float) else str(item) for item in items)]
