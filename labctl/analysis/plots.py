"""Plots of results. Each function returns a matplotlib figure, and a variant has the same colour in all of them.

Most of them draw one of `results.comparisons`. If there are several, pass the one to draw.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from labctl.analysis.comparisons import Comparison, Series
from labctl.analysis.frames import Results
from labctl.analysis.loaded_runs import RunPoint
from labctl.core.errors import InputError
from labctl.core.point_figures import counted_side, tokens_per_s
from labctl.metrics.columns import known
from labctl.store import run_plots
from labctl.studies.size.capacity_plot import capacity as capacity
from labctl.studies.tune.tuning_plot import tuning as tuning

_MARKERS = "osD^vP<>hp*d"
_LINES = ("-", "--", ":", "-.")
_LABEL_LIMIT = 72
_WIDTH, _HEIGHT, _LEGEND_ROW = 11.0, 3.7, 0.2
_SHARES = np.linspace(0, 1, 201)

Value = Callable[[RunPoint], float | None]


@matplotlib.rc_context(run_plots.STYLE)
def latency(results: Results, comparison: Comparison | None = None) -> Figure:
    """Latency against throughput, at the SLO's percentile, with its intervals and limits.

    If no point has a throughput, it is drawn against the load.
    """
    comparison = _comparison_to_draw(results, comparison)
    level = f"p{min((50, 90, 95, 99), key=lambda level: abs(level - comparison.targets.percentile))}"
    latencies = _latencies(comparison)
    steady = any(map(_throughput, comparison.entries))
    kinds = " or ".join(dict.fromkeys(entry.point.load.kind for entry in comparison.entries))
    x_label = _throughput_label(comparison) if steady else f"Load ({kinds})"
    figure, panels = _figure(results, comparison, len(latencies), marks=True)
    for axes, (name, title) in zip(panels, latencies.items(), strict=True):

        def value(entry: RunPoint, name: str = name) -> float | None:
            return entry.point.figure(f"{name}_ms.{level}")

        if not _draw_curves(axes, results, comparison, _throughput if steady else _load, value, f"{name}_ms.{level}"):
            run_plots.show_message(axes, "Not measured")
        if name in comparison.slo:
            limit_ms = comparison.slo[name] * 1000
            axes.axhline(limit_ms, color="black", linestyle="--", linewidth=1)
            axes.annotate("SLO", (0.01, limit_ms), xycoords=("axes fraction", "data"), va="bottom")
        axes.set(title=title, xlabel=x_label, ylabel=f"{level} (ms)")
        _scale(axes)
    return figure


@matplotlib.rc_context(run_plots.STYLE)
def interactivity(results: Results, comparison: Comparison | None = None) -> Figure:
    """Tokens per second for each user, against tokens per second for each GPU. Up and to the right is better."""
    comparison = _comparison_to_draw(results, comparison)
    figure, (axes,) = _figure(results, comparison, 1, marks=True)

    def per_user(entry: RunPoint) -> float | None:
        return 1000 / entry.point.tpot_ms.p50 if entry.point.tpot_ms.p50 else None

    if not _draw_curves(
        axes, results, comparison, per_user, lambda e: (rate := _throughput(e)) and rate / e.run.gpu_count
    ):
        run_plots.show_message(axes, "No point has both a throughput and a TPOT")
    axes.set(xlabel="Per user (tokens/s, from the median TPOT)", ylabel="Per GPU (output tokens/s)")
    axes.set(xlim=(0, axes.get_xlim()[1] * 1.05), ylim=(0, axes.get_ylim()[1] * 1.05))
    return figure


@matplotlib.rc_context(run_plots.STYLE)
def cost(results: Results, comparison: Comparison | None = None) -> Figure:
    """Cost and energy of a million tokens, against throughput."""
    comparison = _comparison_to_draw(results, comparison)
    figure, panels = _figure(results, comparison, 2, marks=True)

    def watt_hours(entry: RunPoint) -> float | None:
        return (joules := entry.point.telemetry.get("joules_per_token")) and joules * 1e6 / 3600

    kinds: tuple[tuple[Value, str, str], ...] = (
        (lambda entry: entry.point.cost_per_mtok, "Cost of a million tokens (price's currency)", "No price is known"),
        (watt_hours, "Energy of a million tokens (Wh)", "No GPU's power was measured"),
    )
    for axes, (value, label, if_empty) in zip(panels, kinds, strict=True):
        if _draw_curves(axes, results, comparison, _throughput, value):
            axes.set(xlabel=_throughput_label(comparison), ylabel=label)
            _scale(axes)
        else:
            measured = any(map(_throughput, comparison.entries))
            run_plots.show_message(axes, if_empty if measured else "No point has a throughput")
            axes.set_axis_off()
    return figure


@matplotlib.rc_context(run_plots.STYLE)
def distributions(results: Results, comparison: Comparison | None = None) -> Figure:
    """The latency distributions of each series, at the highest load that it carries, or else at its lowest."""
    comparison = _comparison_to_draw(results, comparison)
    shown = {series.label: best or next(iter(series.curve), None) for series, best in comparison.ranking}
    labels = {label: f", {entry.point.load}" for label, entry in shown.items() if entry}
    latencies = _latencies(comparison)
    figure, panels = _figure(results, comparison, len(latencies), suffixes=labels)
    for series, style in _styles(results, comparison):
        if (entry := shown[series.label]) and (timings := entry.timings()):
            for axes, values_s in zip(panels, (known(timings.latencies_s[n]) for n in latencies), strict=True):
                if len(values_s):
                    axes.plot(np.quantile(values_s, _SHARES) * 1000, _SHARES * 100, **style, markevery=[100])
    for axes, title in zip(panels, latencies.values(), strict=True):
        axes.set(title=title, xlabel="ms", ylabel="Requests at or under it (%)", ylim=(0, 102))
        _scale(axes, "x")
    return figure


def timeline(results: Results, entry: RunPoint | None = None) -> Figure:
    """Each request, the queue and the GPU utilization during one of `results.entries`; by default the last."""
    entry = entry or next(reversed(results.entries), None)
    if not entry or not (timings := entry.timings()):
        raise InputError("there are no per-request records to draw")
    return run_plots.timeline(entry.run, entry.point, timings, entry.samples())


def _comparison_to_draw(results: Results, comparison: Comparison | None) -> Comparison:
    if comparison or len(results.comparisons) == 1:
        return comparison or results.comparisons[0]
    raise InputError(f"these results hold {len(results.comparisons)} workloads; pass one of results.comparisons")


def _throughput(entry: RunPoint) -> float | None:
    return tokens_per_s(entry.point) if entry.point.steady else None


def _throughput_label(comparison: Comparison) -> str:
    return f"Throughput ({counted_side(entry.point for entry in comparison.entries)} tokens/s)"


def _load(entry: RunPoint) -> float:
    return entry.point.load.value


def _latencies(comparison: Comparison) -> dict[str, str]:
    return run_plots.latencies([entry.point for entry in comparison.entries], comparison.slo)


def _styles(results: Results, comparison: Comparison) -> Iterator[tuple[Series, dict[str, Any]]]:
    names = run_plots.labels_of(results.runs)
    own_names = [series.entries[0].run.label for series in comparison.series]
    for index, series in enumerate(comparison.series):
        place = names.index(own_names[index])
        # Series that share a colour, by name or because the colours have run out, differ in their marker and line.
        repeat = own_names[:index].count(own_names[index]) + place // len(run_plots.COLOURS)
        marker, line = _MARKERS[(place + repeat) % len(_MARKERS)], _LINES[repeat % len(_LINES)]
        colour = run_plots.COLOURS[place % len(run_plots.COLOURS)]
        yield series, {"color": colour, "marker": marker, "linestyle": line, "markersize": 5}


def _figure(
    results: Results, comparison: Comparison, count: int, marks: bool = False, suffixes: dict[str, str] | None = None
) -> tuple[Figure, list[Axes]]:
    """Creates a figure with `count` panels. Its margins are fixed, because a layout engine would be slow."""

    def label(series: Series) -> str:
        text = series.label if len(series.label) <= _LABEL_LIMIT else f"{series.label[:34]}…{series.label[-37:]}"
        text += " (nonsense output)" if series.output_check_failed else ""
        return text + (suffixes or {}).get(series.label, "")

    legend = [Line2D([], [], **style, label=label(series)) for series, style in _styles(results, comparison)][:48]
    if marks:
        grey: dict[str, Any] = {"color": "grey", "linestyle": ""}
        legend.append(
            Line2D([], [], **grey, marker="o", markerfacecolor="white", label="saturated, or too few requests")
        )
        legend.append(Line2D([], [], **grey, marker="x", label="not valid, or overruled"))
    longest = max(len(str(each.get_label())) for each in legend)
    columns = min(len(legend), 2 if longest > 48 else 3 if longest > 26 else 5)
    below = 0.65 + _LEGEND_ROW * math.ceil(len(legend) / columns)
    height = _HEIGHT + below
    figure = Figure(figsize=(_WIDTH, height))
    margins = {"left": 0.07, "right": 0.985, "bottom": below / height, "top": 1 - 0.62 / height, "wspace": 0.27}
    panels = list(figure.subplots(1, count, squeeze=False, gridspec_kw=margins)[0])
    figure.suptitle(comparison.title[:130], y=1 - 0.08 / height)
    figure.legend(handles=legend, loc="lower center", ncols=columns)
    return figure, panels


def _draw_curves(axes: Axes, results: Results, comparison: Comparison, x: Value, y: Value, figure: str = "") -> bool:
    """`figure` names the interval of `y`. Returns whether there was anything to draw."""
    for series, style in _styles(results, comparison):
        overrules = comparison.standings[series.label].overrules
        curve = [entry for entry in series.curve if x(entry) and y(entry) and not overrules(entry)]
        doubtful = [entry for entry in curve if entry.point.saturated or figure in entry.point.unsupported]
        invalid = [
            entry for entry in series.entries if (not entry.point.valid or overrules(entry)) and x(entry) and y(entry)
        ]
        for entries, overrides in (
            (curve, {"linewidth": 1.3}),
            (doubtful, {"linestyle": "", "markerfacecolor": "white"}),
            (invalid, {"linestyle": "", "marker": "x"}),
        ):
            if entries:
                axes.plot(np.array(list(map(x, entries))), np.array(list(map(y, entries))), **style | overrides)
        # A saturated point gets no interval, because its latency keeps growing.
        if figure and (curve := [entry for entry in curve if not entry.point.saturated]):
            ends = [[end or y(e) for end in e.point.intervals.get(figure, (None, None))] for e in curve]
            axes.vlines(np.array(list(map(x, curve))), *np.array(ends).T, color=style["color"], linewidth=0.8)
    return bool(axes.lines)


def _scale(axes: Axes, which: str = "y") -> None:
    """Starts the axis at zero, or makes it logarithmic if one overloaded point would flatten all the others."""
    low, high = axes.dataLim.intervaly if which == "y" else axes.dataLim.intervalx
    if which == "y":
        axes.set_xlim(left=0)
    if not 0 < low * 20 < high:
        axes.set(**{f"{which}lim": (0, max(high, 1e-9) * 1.12 if axes.lines else 1)})
        return
    axes.set(**{f"{which}scale": "log"})
    axis = axes.yaxis if which == "y" else axes.xaxis
    axis.set_major_locator(LogLocator(subs=(1, 3) if high < 2000 * low else (1,)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_locator(NullLocator())
