"""A report as a file: HTML, Markdown, CSV or PNG."""

import base64
import io
import re
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup

from labctl import __version__
from labctl.analysis import report_content
from labctl.analysis.comparisons import Comparison
from labctl.analysis.frames import Results
from labctl.core.errors import InputError
from labctl.core.redaction import clean
from labctl.files.outputs import Output
from labctl.files.table_writer import inert

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Plots take about a second for each workload, and so only the latest few get them.
PLOTTED = 3
_TIMELINES = 2


def writer(path: Path, force: bool = False) -> Callable[[Results], str | None]:
    """Refuses a path that may not be written before any work is done.

    The function that it returns writes the report, and returns a message for the user if that went elsewhere.
    """
    formats = {".html": _html, ".htm": _html, ".md": _markdown, ".csv": _csv, ".png": _png}
    if not (render := formats.get(path.suffix.lower())):
        raise InputError(f"--output {path}: name a file that ends in .html, .md, .csv or .png")
    output = Output(path, force)

    def write(results: Results) -> str | None:
        content = render(results)
        try:
            output.write(content)
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from error
        return output.notice

    return write


def _html(results: Results) -> bytes:
    pictures = [list(_pictures(results, each)) for each in results.comparisons[:PLOTTED]]
    searches = [_inline(each) if each else None for each in _searches(results)]
    options = {"autoescape": True, "finalize": _cleaned}
    return _rendered("report.html.j2", results, options, pictures=pictures, searches=searches)


def _cleaned(value: object) -> object:
    """Markup is the template's own output, or a picture."""
    return clean(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _inline(figure: "Figure") -> Markup:
    return Markup(base64.b64encode(_bytes(figure)).decode())


def _searches(results: Results) -> list["Figure | None"]:
    """A picture for each of `results.findings` that has one."""
    from labctl.analysis import plots

    sizings = [
        plots.capacity([run for run in each.runs if run.capacity]) if place < PLOTTED else None
        for place, each in enumerate(results.sizings)
    ]
    tunings = [plots.tuning(run) if place < PLOTTED else None for place, run in enumerate(results.tunings)]
    return [*sizings, *tunings]


def _markdown(results: Results) -> bytes:
    def plain(value: object) -> str:
        return re.sub(r"([\\`*_\[\]<>|#&$~!])", r"\\\1", " ".join(clean(str(value)).split()))

    return _rendered("report.md.j2", results, {}, plain=plain, clean=clean)


def _rendered(template: str, results: Results, options: dict[str, Any], **values: Any) -> bytes:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined, **options
    )
    return (
        environment.get_template(template)
        .render(results=results, answers=report_content, version=__version__, **values)
        .encode()
    )


def _pictures(results: Results, comparison: Comparison) -> Iterator[tuple[str, str]]:
    from labctl.analysis import plots

    points = [entry.point for series in comparison.series for entry in series.entries]
    steady = [point for point in points if point.steady and point.output_tokens_per_s]
    across = "throughput" if steady else "load"
    figures = {f"Latency against {across}, with 95% intervals": plots.latency(results, comparison)}
    if steady:
        figures["Tokens a second for each user, against each GPU"] = plots.interactivity(results, comparison)
    if any(point.cost_per_mtok or "joules_per_token" in point.telemetry for point in steady):
        figures["Cost and energy of a million output tokens"] = plots.cost(results, comparison)
    if any(entry.records.exists() for series in comparison.series for entry in series.curve):
        figures["Latency distributions"] = plots.distributions(results, comparison)
    for series, best in comparison.ranking[:_TIMELINES]:
        if results.timings(entry := best or series.entries[-1]):
            figures[f"Requests through time: {series.label}, {entry.point.load}"] = plots.timeline(results, entry)
    for caption, figure in figures.items():
        yield caption, _inline(figure)


def _bytes(figure: "Figure", **options: Any) -> bytes:
    with io.BytesIO() as buffer:
        figure.savefig(buffer, format="png", dpi=110, pil_kwargs={"compress_level": 3}, **options)
        return buffer.getvalue()


def _png(results: Results) -> bytes:
    from labctl.analysis import plots

    if not results.comparisons and len(searches := _searches(results)) == 1 and searches[0]:
        return _captioned(searches[0], results.findings[0].lines)
    if len(results.comparisons) != 1:
        raise InputError(
            f"a picture shows one workload, and there are {len(results.comparisons)}; name its runs, or write .html"
        )
    return _captioned(plots.latency(results), report_content.answer(results.comparisons[0]))


def _captioned(figure: "Figure", lines: list[str]) -> bytes:
    text = "\n".join(textwrap.fill(clean(line), 130) for line in lines)
    figure.text(0.07, 1.02, text, va="bottom", parse_math=False)
    return _bytes(figure, bbox_inches="tight")


def _csv(results: Results) -> bytes:
    if not results.entries:
        raise InputError("a CSV file holds the points of benchmarks, and there are none; write .html or .md")

    frame = results.points.astype(object).map(lambda value: inert(clean(value)) if isinstance(value, str) else value)
    text: str = frame.rename(columns=clean).to_csv(index=False)
    return text.encode()
