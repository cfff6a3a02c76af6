"""What a report says, as plain text and tables. Each format only lays these out."""

import json
import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import msgspec

from labctl.analysis.comparisons import Comparison, Entry
from labctl.core.notation import listed, option
from labctl.core.results import Run
from labctl.core.spec import Spec
from labctl.core.studies import takes
from labctl.core.wording import Table, figure, share, verdict


def answer(comparison: Comparison) -> list[str]:
    """The winner, then what the reader must know to trust that."""
    series, best = comparison.ranking[0]
    limits = ", ".join(f"{name} ≤ {limit}" for name, limit in comparison.slo.items())
    under = f"With {comparison.percentile:g}% of requests within {limits}" if limits else "With no SLO"
    if not best:
        why = "misses the SLO" if limits else "fails over 1% of its requests"
        return [
            f"{under}, no GPU carries any load: each point {why}, is saturated, too short or not valid.",
            *_caveats(comparison),
        ]
    point, bests = best.point, [entry for _, entry in comparison.ranking if entry]
    by_cost = comparison.by_cost
    merit = "" if len(comparison.series) == 1 else " is the cheapest: it" if by_cost else " is the fastest per GPU: it"
    cost = f", at {figure(point.cost_per_mtok)} a million tokens" if point.cost_per_mtok else ""
    lines = [f"{under}, {series.label}{merit} carries {figure(point.requests_per_s)} requests/s{cost}."]
    if not by_cost and len(bests) > 1:
        lines.append("Not every GPU has a price, so cost was not compared: pass --price GPU=AMOUNT.")
    if limits and (point.intervals["slo_attainment"][0] or 0) * 100 < comparison.percentile:
        lines.append(f"Its {point.ok + point.failed} requests are too few to be sure that it meets the SLO there.")
    if len(bests) > 1 and _too_close(bests[0], bests[1], by_cost):
        lines.append(f"{comparison.ranking[1][0].label} is within the uncertainty of that.")
    if untested := [each.label for each, entry in comparison.ranking if entry and entry is each.curve[-1]]:
        lines.append(f"No higher load was measured on {', '.join(untested)}, which may carry more.")
    return [*lines, *_caveats(comparison)]


def _too_close(first: Entry, second: Entry, by_cost: bool) -> bool:
    def ends(entry: Entry) -> list[float]:
        each = (entry.run.price_per_hour or 1) if by_cost else entry.run.gpu_count
        return [
            (end or entry.point.requests_per_s or 0) / each
            for end in entry.point.intervals.get("requests_per_s", (0, 0))
        ]

    return ends(first)[0] <= ends(second)[1]


def _caveats(comparison: Comparison) -> Iterator[str]:
    if len(comparison.targets) > 1:
        yield "These runs had different SLOs, so none was applied: pass --slo."
    if comparison.differences:
        yield f"These runs differ in {', '.join(comparison.differences)}."


def ranking(comparison: Comparison) -> Table:
    rows = [[series.label, *(_cells(best) if best else ["none", *["-"] * 5])] for series, best in comparison.ranking]
    return Table(["GPU", "carries", "req/s", "tok/s", "TTFT p95", "TPOT p95", "cost/Mtok"], rows, (0, 1))


def _cells(entry: Entry) -> list[str]:
    point = entry.point
    latencies = [
        figure(getattr(point, name).p95) + "*" * (f"{name}.p95" in point.unsupported) for name in ("ttft_ms", "tpot_ms")
    ]
    rates = [figure(point.requests_per_s), figure(point.output_tokens_per_s)]
    return [str(point.load), *rates, *latencies, figure(point.cost_per_mtok)]


def points(comparison: Comparison) -> Table:
    """Every point, also those that a later run has replaced."""
    rows = []
    for series in comparison.series:
        for entry in sorted(series.entries, key=lambda entry: entry.point.load.value):
            point = (
                entry.point
                if comparison.slo
                else msgspec.structs.replace(entry.point, slo_met=None, slo_attainment=None)
            )
            replaced = point.valid and not any(entry is each for each in series.curve)
            said = verdict(point) + ", since rerun" * replaced
            rows.append(
                [series.label, *_cells(entry), share(point.slo_attainment), str(point.failed), said, entry.run.id]
            )
    header = [
        "GPU",
        "load",
        "req/s",
        "tok/s",
        "TTFT p95",
        "TPOT p95",
        "cost/Mtok",
        "in SLO",
        "failed",
        "verdict",
        "run",
    ]
    return Table(header, rows, (0, 1, 9, 10))


def troubles(comparison: Comparison) -> Table:
    rows = []
    for series in comparison.series:
        for _, _, point in series.entries:
            said = [(f"{each.count} failed: {cause}", each.message) for cause, each in point.failures.items()]
            said += [("not valid", each) for each in point.problems] + [("warning", each) for each in point.warnings]
            rows += [[series.label, str(point.load), *each] for each in said]
    return Table(["GPU", "load", "what", "message"], rows, (0, 1, 2, 3))


def command(run: Run) -> str:
    """What reproduces the run. The seed makes it send the very same prompts."""
    if run.imported_from:
        return shlex.join(["labctl", "import", run.imported_from, f"--gpu={run.gpu}"])
    usual = {name: field.default for name, field in Spec.model_fields.items()}
    words = ["labctl", study := "bench" if run.study == "confirm" else run.study]
    fields: dict[str, Any] = {"model": [run.model], **run.spec, "seed": run.seed}
    for name, value in fields.items():
        if name == "study" or not takes(study, name) or value == usual.get(name) or value in (None, [], {}):
            continue
        if name in ("prompts", "trace", "ca_cert") and value.startswith("/work/.labctl/inputs/"):
            value = PurePosixPath(value).name
        if value is True:
            words.append(option(name))
            continue
        for text in _spelt(name, value):
            words += [f"{option(name)}={text}"] if text.startswith("-") else [option(name), text]
    return shlex.join(words)


def _spelt(name: str, value: Any) -> list[str]:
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
