"""Prints runs, reports and the lab's status as text that suits 80 columns or a pipe. No figure is truncated."""

import shutil
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from labctl.cli.terminal import printable
from labctl.core.formatting import TextTable, figure, share, verdict
from labctl.core.notation import milliseconds, short_name
from labctl.core.point_figures import generates, tokens_per_s
from labctl.core.results import Load, Point, Run
from labctl.spec.load import PointOptions, WorkloadOptions
from labctl.studies.study_table import spec_of, study_of

if TYPE_CHECKING:
    from labctl.analysis.baseline import BaselineVerdict
    from labctl.analysis.comparisons import Comparison
    from labctl.provision.lab_status import LabStatus
    from labctl.studies.summary import StudySummary

_LATENCIES = (("ttft_ms", "TTFT"), ("tpot_ms", "TPOT"), ("e2e_ms", "e2e"))


def print_run(run: Run) -> None:
    spec = spec_of(run)
    click.echo()
    where = run.hardware.get("device") or spec.url or run.gpu
    title = f"{run.model} on {spec.url_name} ({where})" if spec.url_name else f"{run.model} on {where}"
    _paragraph(f"{title}: {run.place_in_matrix}" if run.place_in_matrix else title, bold=True)
    _paragraph(_conditions(run, spec))
    if run.points:
        click.echo()
        _print_latencies(run.points, _LATENCIES if generates(run.points) else _LATENCIES[-1:])
        click.echo()
        if any(point.reasons for point in run.points):
            _print_latencies(run.points, [("ttfat_ms", "TTFAT")])
            _paragraph("TTFAT is the time to the first answer token, after the model's reasoning.")
            click.echo()
        _print_throughput(run, spec)
        click.echo()
        _print_remarks(run.points)
    for note in run.notes:
        _paragraph(note)


def print_finding(finding: "StudySummary") -> None:
    click.echo()
    _paragraph(finding.title, bold=True)
    for line in finding.lines:
        _paragraph(line)
    for table in finding.tables:
        if table.rows:
            click.echo()
            print_table(table)


def print_table(table: TextTable) -> None:
    _table([table.header], table.rows, table.text_columns)


def print_listing(runs: Sequence[Run]) -> None:
    rows = []
    for run in runs:
        status = "not valid" if run.status == "complete" and run.problems else run.status
        points = _loads_text([point.load for point in run.points], ",") or "none"
        points = points if issubclass(study_of(run), PointOptions) else run.study
        rows.append([run.id, short_name(run.model), f"{run.gpu} {run.place_in_matrix}".rstrip(), status, points])
    named = "variant" if any(run.place_in_matrix for run in runs) else "GPU"
    _table([["run", "model", named, "status", "points"]], rows, left=range(5), may_wrap=False)


def print_comparisons(comparisons: Sequence["Comparison"], for_plots: str = "--output report.html") -> None:
    from labctl.analysis import answers

    for comparison in comparisons:
        _paragraph(comparison.title, bold=True)
        for line in answers.answer(comparison):
            _paragraph(line)
        click.echo()
        print_table(answers.ranking(comparison))
        click.echo()
    _paragraph(f"Latencies are in ms; * marks too few requests. {for_plots} shows every point, with plots.")


def print_verdict(result: "BaselineVerdict", table: TextTable) -> None:
    _paragraph(f"Run {result.run} against baseline {result.baseline}", bold=True)
    if result.changed:
        _paragraph(f"They differ in: {', '.join(result.changed)}.")
    print_table(table)
    for problem in result.problems:
        _paragraph(f"It cannot pass: {problem}.")
    for warning in result.warnings:
        _paragraph(warning)
    if result.outcome == "regression":
        _paragraph("Regression.", bold=True)
    elif result.outcome == "inconclusive":
        _paragraph(f"The comparison is inconclusive: {'; '.join(result.inconclusive)}.", bold=True)
        _paragraph("Measure both runs with more --requests or a longer --duration.")
    elif result.outcome == "passed":
        _paragraph("No regression was found.", bold=True)
        if any(each.verdict in ("unclear", "too few requests") for each in result.differences):
            _paragraph('A smaller change cannot be ruled out in the figures marked "unclear" or "too few".')


def print_jobs(jobs: Sequence[dict[str, str]]) -> None:
    _table([["benchmark", "phase", "title"]], [list(job.values()) for job in jobs], left=range(3), may_wrap=False)


def print_status(status: "LabStatus") -> None:
    for component in status.components:
        click.echo(printable(f"{component.name:<14}{component.state}"))
    click.echo()
    nodes = [[n.name, n.gpu, str(n.count), figure(n.cost_per_hour), n.state] for n in status.gpu_nodes]
    if nodes:
        _table([["GPU node", "GPU", "count", "cost/h", "state"]], nodes, left=(0, 1, 4))
    cost = (
        "unknown: add each GPU's price to lab.yaml" if status.cost_per_hour is None else f"{status.cost_per_hour:.2f}"
    )
    click.echo(f"The hourly cost of the GPU nodes is {cost}.\n" if nodes else "No GPU node is up.")
    engines = [[e.name, f"{e.count} × {e.gpu}", f"{e.age_s / 60:.0f} min", e.state] for e in status.engines]
    if engines:
        _table([["engine", "GPU", "age", "state"]], engines, left=(0, 1, 3))
    else:
        click.echo("No engine is running.")


def _conditions(run: Run, spec: WorkloadOptions) -> str:
    measured = next((point for point in run.points if point.ok), None)
    parts = [" ".join(filter(None, (run.engine, run.engine_settings.get("quantization"))))]
    if adapter := run.engine_settings.get("adapter"):
        parts.append(f"adapter {adapter}")
    if weights_mib := run.hardware.get("weights_mib"):
        parts.append(f"weights {weights_mib:.0f} MiB")
    if measured and measured.input_tokens.mean and measured.output_tokens.mean:
        parts.append(
            f"{measured.input_tokens.mean:.0f} tokens in and {measured.output_tokens.mean:.0f} out "
            f"(from {measured.tokens_from})"
        )
        if measured.image_tokens:
            parts.append(
                f"the input includes {measured.image_tokens} tokens of {spec.images} image(s) of {spec.image_size}"
            )
        if by_turn := measured.input_tokens_by_turn:
            parts.append(f"input grows from {by_turn[0]:.0f} tokens in the first turn to {by_turn[-1]:.0f} in the last")
    elif measured and measured.input_tokens.mean and (texts := measured.texts_per_request):
        tokens = f"{measured.input_tokens.mean / texts:.0f} tokens (from {measured.tokens_from})"
        parts.append(f"{spec.endpoint} of {texts} text(s) of {tokens}; tok/s and cost count input tokens")
    if spec.text:
        parts.append(f"{spec.text} text")
    if run.tool != "builtin":
        parts.append(f"sent by {run.tool}")
    if isinstance(spec, PointOptions) and spec.rate:
        parts.append(f"{spec.arrivals} arrivals")
    if spec.slo:
        limits = ", ".join(f"{name} {milliseconds(limit_s)}" for name, limit_s in spec.slo.items())
        parts.append(f"SLO {limits} for {spec.percentile:g}%")
    return "; ".join(filter(None, parts))


def _print_latencies(points: Sequence[Point], latencies: Sequence[tuple[str, str]]) -> None:
    levels = ("p50", "p95", "p99")
    headers = [
        ["", *(cell for _, title in latencies for cell in (f"{title} ms", "", ""))],
        [_load_header(points), *(f"{level} " for _ in latencies for level in levels)],
    ]
    rows = [
        [_load_cell(point, points)]
        + [
            figure(point.figure(f"{metric}.{level}")) + ("*" if f"{metric}.{level}" in point.unsupported else " ")
            for metric, _ in latencies
            for level in levels
        ]
        for point in points
    ]
    _table(headers, rows, gap=" ")


def _print_throughput(run: Run, spec: WorkloadOptions) -> None:
    columns = {
        _load_header(run.points): [_load_cell(point, run.points) for point in run.points],
        "ok": [str(point.ok) for point in run.points],
        "failed": [str(point.failed) for point in run.points],
        "req/s": [figure(point.requests_per_s) for point in run.points],
    }
    if not generates(run.points):
        columns["texts/s"] = [figure(point.texts_per_s) for point in run.points]
    columns["tok/s"] = [figure(tokens_per_s(point)) for point in run.points]
    if spec.slo:
        columns["in SLO"] = [share(point.slo_attainment) for point in run.points]
        columns["good/s"] = [figure(point.goodput_per_s) for point in run.points]
    if run.price_per_hour:
        columns["cost/Mtok"] = [figure(point.cost_per_mtok) for point in run.points]
    if spec.prompts or spec.prefix_tokens or spec.trace or spec.turns > 1:
        columns["cached"] = [share(point.cache_hit_rate) for point in run.points]
    if any(point.answer_outcomes for point in run.points):
        columns["well formed"] = [share(_well_formed_share(point)) for point in run.points]
    if any(point.acceptance_rate is not None for point in run.points):
        columns["accepted"] = [share(point.acceptance_rate) for point in run.points]
    if any("joules_per_token" in point.telemetry for point in run.points):
        columns["J/tok"] = [figure(point.telemetry.get("joules_per_token")) for point in run.points]
    columns["verdict"] = [verdict(point, bool(spec.slo)) for point in run.points]
    _table([list(columns)], list(zip(*columns.values(), strict=True)), left=[len(columns) - 1])


def _well_formed_share(point: Point) -> float | None:
    checked = sum(point.answer_outcomes.values())
    return point.answer_outcomes.get("valid", 0) / checked if checked else None


def _print_remarks(points: Sequence[Point]) -> None:
    if any(name.startswith(metric) for point in points for name in point.unsupported for metric, _ in _LATENCIES):
        _paragraph("* Too few requests to support this percentile.")
    if any(point.saturated for point in points):
        _paragraph("Saturated: the queue grew, so latency would keep rising in a longer run.")
    remarks = defaultdict(list)
    for point in points:
        failures = [f"{each.count} failed with {cause}: {each.message}" for cause, each in point.failures.items()]
        for remark in (*(f"not valid: {problem}" for problem in point.problems), *failures, *point.warnings):
            remarks[remark].append(point.load)
    for remark, loads in remarks.items():
        _paragraph(f"At {_loads_text(loads, ', ')}: {remark}")


def _loads_text(loads: Sequence[Load], separator: str) -> str:
    """Such as "concurrency 1,64; rate 2,4". An imported sweep can hold both kinds."""
    values = defaultdict(list)
    for load in loads:
        values[load.kind].append(f"{load.value:g}")
    return "; ".join(f"{kind} {separator.join(each)}" for kind, each in values.items())


def _load_header(points: Sequence[Point]) -> str:
    return points[0].load.kind if len({point.load.kind for point in points}) == 1 else "load"


def _load_cell(point: Point, points: Sequence[Point]) -> str:
    return f"{point.load.value:g}" if _load_header(points) == point.load.kind else str(point.load)


def _paragraph(text: str, bold: bool = False) -> None:
    width = min(shutil.get_terminal_size().columns, 100)
    wrapped = textwrap.fill(text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    if wrapped:
        click.secho(printable(wrapped), bold=bold)


def _table(
    headers: Sequence[Sequence[str]],
    rows: Sequence[Sequence[str]],
    left: Sequence[int] = (),
    gap: str = "  ",
    may_wrap: bool = True,
) -> None:
    """Prints a table. If it is too wide, the gaps shrink; then, if it `may_wrap`, each first cell gets its own line."""
    widths = [max(map(len, column)) for column in zip(*headers, *rows, strict=True)]
    available = shutil.get_terminal_size().columns
    gap = gap if sum(widths) + len(gap) * (len(widths) - 1) <= available else " "
    if (
        may_wrap
        and 0 in left
        and sum(widths) + len(widths) - 1 > available >= sum(widths[1:]) + len(widths) + len(headers[0][0])
    ):
        widths[0] = len(headers[0][0])
        rows = [each for first, *rest in rows for each in ([first], ["", *rest])]

    def line(cells: Sequence[str]) -> str:
        padded = (cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(cells))
        return printable(gap.join(padded).rstrip())

    click.secho("\n".join(map(line, headers)), bold=True)
    click.echo("\n".join(map(line, rows)))
