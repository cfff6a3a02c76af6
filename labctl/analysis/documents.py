"""Writes a report to a file as HTML, Markdown, CSV or PNG."""

import base64
import io
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from labctl import __version__
from labctl.analysis import answers
from labctl.analysis.comparisons import Comparison
from labctl.analysis.frames import Results
from labctl.core.errors import InputError, explaining_os_errors
from labctl.core.point_figures import counted_side, generates, tokens_per_s
from labctl.core.redaction import clean
from labctl.files.outputs import OutputFile
from labctl.files.table_writer import escape_formula

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Plots take about a second for each workload, so only this many of the latest workloads get them.
PLOTTED = 3
_TIMELINES = 2


def checked_output(path: Path, force: bool = False) -> OutputFile:
    """Refuses a path that cannot take a report. Call it before any work is done."""
    if path.suffix.lower() not in _RENDERERS:
        raise InputError(f"--output {path}: name a file that ends in .html, .md, .csv or .png")
    return OutputFile(path, force)


def write(results: Results, output: OutputFile) -> None:
    content = _RENDERERS[output.path.suffix.lower()](results)
    with explaining_os_errors(f"cannot write {output.path}", "choose another --output"):
        output.write(content)


def _html(results: Results) -> bytes:
    pictures = [list(_comparison_plots(results, each)) for each in results.comparisons[:PLOTTED]]
    searches = [_base64_png(each) if each else None for each in _search_plots(results)]
    options = {"autoescape": True, "finalize": _cleaned}
    return _render("report.html.j2", results, options, pictures=pictures, searches=searches)


def _cleaned(value: object) -> object:
    """Removes secrets from text. Markup is safe already: it is the template's own output, or an encoded plot."""
    return clean(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _base64_png(figure: "Figure") -> Markup:
    return Markup(base64.b64encode(_bytes(figure)).decode())


def _search_plots(results: Results) -> list["Figure | None"]:
    """Returns a plot, or None, for each sizing and each tuning, in the order of `results.findings`."""
    from labctl.analysis import plots

    sizings = [
        plots.capacity([run for run in each.runs if run.capacity], results.runs) if index < PLOTTED else None
        for index, each in enumerate(results.sizings)
    ]
    tunings = [plots.tuning(run) if index < PLOTTED else None for index, run in enumerate(results.tunings)]
    return [*sizings, *tunings]


def _markdown(results: Results) -> bytes:
    def plain(value: object) -> str:
        return re.sub(r"([\\`*_\[\]<>|#&$~!])", r"\\\1", " ".join(clean(str(value)).split()))

    return _render("report.md.j2", results, {}, plain=plain, clean=clean)


def _render(template: str, results: Results, options: dict[str, Any], **values: Any) -> bytes:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined, **options
    )
    return (
        environment.get_template(template)
        .render(results=results, answers=answers, version=__version__, **values)
        .encode()
    )


def _comparison_plots(results: Results, comparison: Comparison) -> Iterator[tuple[str, str]]:
    from labctl.analysis import plots

    points = [entry.point for entry in comparison.entries]
    steady = [point for point in points if point.steady and tokens_per_s(point)]
    x_axis = "throughput" if steady else "load"
    figures = {f"Latency against {x_axis}, with 95% intervals": plots.latency(results, comparison)}
    if steady and generates(points):
        figures["Tokens per second, per user and per GPU"] = plots.interactivity(results, comparison)
    if any(point.cost_per_mtok or "joules_per_token" in point.telemetry for point in steady):
        figures[f"Cost and energy of a million {counted_side(points)} tokens"] = plots.cost(results, comparison)
    if any(entry.records.exists() for series in comparison.series for entry in series.curve):
        figures["Latency distributions"] = plots.distributions(results, comparison)
    for series, best in comparison.ranking[:_TIMELINES]:
        if (entry := best or series.entries[-1]).timings():
            figures[f"Requests over time: {series.label}, {entry.point.load}"] = plots.timeline(results, entry)
    for caption, figure in figures.items():
        yield caption, _base64_png(figure)


def _bytes(figure: "Figure", **options: Any) -> bytes:
    with io.BytesIO() as buffer:
        figure.savefig(buffer, format="png", dpi=110, pil_kwargs={"compress_level": 3}, **options)
        return buffer.getvalue()


def _png(results: Results) -> bytes:
    from labctl.analysis import plots

    if not results.comparisons and len(searches := _search_plots(results)) == 1 and searches[0]:
        return _captioned(searches[0], results.findings[0].lines)
    if len(results.comparisons) != 1:
        raise InputError(
            f"a PNG file shows one workload, and there are {len(results.comparisons)}; "
            "select the runs of one workload, or write .html"
        )
    return _captioned(plots.latency(results), answers.answer(results.comparisons[0]))


def _captioned(figure: "Figure", lines: list[str]) -> bytes:
    text = "\n".join(textwrap.fill(clean(line), 130) for line in lines)
    figure.text(0.07, 1.02, text, va="bottom", parse_math=False)
    return _bytes(figure, bbox_inches="tight")


def _csv(results: Results) -> bytes:
    if not results.entries:
        raise InputError("a CSV file holds the points of benchmarks, and there are none; write .html or .md")

    frame = results.points.astype(object).map(
        lambda value: escape_formula(clean(value)) if isinstance(value, str) else value
    )
    text: str = frame.rename(columns=clean).to_csv(index=False)
    return text.encode()


_RENDERERS = {".html": _html, ".htm": _html, ".md": _markdown, ".csv": _csv, ".png": _png}
