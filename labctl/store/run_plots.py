"""The plots that are stored with a run."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from labctl.core.point_figures import counted_side, generates, throughput_name, tokens_per_s
from labctl.core.results import Point, Run
from labctl.files.atomic import replacing
from labctl.metrics.columns import Timings, known
from labctl.metrics.telemetry import TelemetrySample

_LOAD_LABELS = {
    "rate": "Requested rate (requests/s)",
    "concurrency": "Concurrency (streams)",
    "speed": "Trace speed (×)",
}
_LATENCIES = {
    "ttft": "Time to first token",
    "ttfat": "Time to first answer token",
    "tpot": "Time per output token",
    "e2e": "End-to-end latency",
}
_BLUE, _ORANGE, _RED, _GREY = "#0072b2", "#e69f00", "#d55e00", "#888888"
COLOURS = (
    "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00",
    "#332288", "#999933", "#882255", "#444444", "#8c564b", "#17becf",
)  # fmt: skip
_MAX_DOTS = 5000
STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "legend.frameon": False,
    "text.parse_math": False,  # A model's name may hold dollar signs.
}


def latencies(points: Sequence[Point], slo: Collection[str]) -> dict[str, str]:
    """The latencies to draw, with their titles. TTFAT is one of them if the model reasons or the SLO limits it."""
    if not generates(points):
        return {"e2e": _LATENCIES["e2e"]}
    with_ttfat = "ttfat" in slo or any(point.reasons for point in points)
    return {name: title for name, title in _LATENCIES.items() if with_ttfat or name != "ttfat"}


@matplotlib.rc_context(STYLE)
def plot_run(run: Run, slo_s: dict[str, float], path: Path) -> None:
    """Plots latency and throughput against the load."""
    points = sorted((point for point in run.points if point.ok), key=lambda point: point.load.value)
    if not points:
        return
    shown = latencies(points, slo_s)
    rows, columns = (2, len(shown) // 2 + 1) if len(shown) > 1 else (1, 2)
    figure = Figure(figsize=(10, 1 + 3 * rows), layout="constrained")
    figure.suptitle(_title(run))
    *latency_axes, throughput_axes = (figure.add_subplot(rows, columns, index + 1) for index in range(len(shown) + 1))
    for axes, (name, title) in zip(latency_axes, shown.items(), strict=True):
        for level, colour in (("p50", _BLUE), ("p95", _ORANGE)):
            _draw_curve(axes, points, f"{name}_ms.{level}", colour)
        if name in slo_s:
            axes.axhline(slo_s[name] * 1000, color=_RED, linestyle="--", linewidth=1)
        axes.set(title=title, ylabel="ms")
    _draw_curve(throughput_axes, points, throughput_name(points[0]), "black")
    throughput_axes.set(title="Throughput", ylabel=f"{counted_side(points).title()} tokens/s")
    if not any(map(tokens_per_s, points)):
        show_message(throughput_axes, "Not measured:\nno point had a steady window")
    for axes in figure.axes:
        _label_loads(axes, points)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    legend = [
        Line2D([], [], color=_BLUE, marker="o", label="p50"),
        Line2D([], [], color=_ORANGE, marker="o", label="p95"),
        Line2D([], [], color=_GREY, marker="|", markersize=12, linestyle="", label="95% interval"),
        Line2D([], [], color=_GREY, marker="o", markerfacecolor="white", linestyle="", label="too few requests"),
        *([Line2D([], [], color=_RED, linestyle="--", label="SLO")] if slo_s else []),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend))
    save(figure, path)


@matplotlib.rc_context(STYLE)
def timeline(run: Run, point: Point, columns: Timings, samples: Sequence[TelemetrySample]) -> Figure:
    """Plots each request's latency, the queue length and the GPU utilization over the time of one point."""
    gpu_use = [(sample.time_s, 100 * sample.value) for sample in samples if sample.metric == "gpu_use"]
    figure = Figure(figsize=(11, 6.5 if gpu_use else 5.5))
    figure.suptitle(f"{_title(run)}, {point.load}{_status_suffix(point, ', ')}")
    margins = {"left": 0.07, "right": 0.83, "bottom": 0.09, "top": 0.92, "hspace": 0.12}
    heights = [3, 2, 1.3] if gpu_use else [3, 2]
    latency, queue, *gpu = figure.subplots(len(heights), sharex=True, height_ratios=heights, gridspec_kw=margins)
    shown = slice(None, None, 1 + len(columns) // _MAX_DOTS)
    failed_s = np.where(columns.ok, np.nan, columns.end_s - columns.start_s)
    latency.plot(columns.start_s[shown], columns.e2e_s[shown] * 1000, ".", color=_ORANGE, label="end to end")
    if generates([point]):
        latency.plot(columns.start_s[shown], columns.ttft_s[shown] * 1000, ".", color=_BLUE, label="first token")
    if len(known(failed_s)):
        latency.plot(columns.start_s[~columns.ok], known(failed_s) * 1000, "x", color=_RED, label="failed")
    latency.set(ylabel="Latency, at the request's start (ms)")

    times_s = np.linspace(0, columns.end_s.max(), 1000)
    in_flight = np.searchsorted(columns.start_s, times_s) - np.searchsorted(np.sort(columns.end_s), times_s)
    queue.plot(times_s, in_flight, color="black", linewidth=1, label="in flight")
    for metric, colour in (("running", _BLUE), ("waiting", _RED)):
        if series := [(s.time_s, s.value) for s in samples if s.metric == f"requests_{metric}"]:
            queue.plot(*zip(*series, strict=True), ".-", color=colour, linewidth=1, label=f"{metric} in the engine")
    queue.set(ylabel="Requests")
    if gpu:
        gpu[0].plot(*zip(*gpu_use, strict=True), ".-", color="black", linewidth=1)
        gpu[0].set(ylabel="GPU utilization (%)", ylim=(0, 105))
    figure.axes[-1].set(xlabel="Time (s)")
    for axes in (latency, queue):
        if point.window and point.window.steady:
            axes.axvspan(point.window.start_s, point.window.end_s, color=_GREY, alpha=0.12, label="steady window")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def show_message(axes: Axes, text: str) -> None:
    """Explains why a panel is empty."""
    axes.text(0.5, 0.5, text, ha="center", color=_GREY, transform=axes.transAxes)


def labels_of(runs: Sequence[Run]) -> list[str]:
    """The labels of a report's runs. A label's place in this list picks its colour in every plot."""
    return sorted({run.label for run in runs})


def _title(run: Run) -> str:
    warning = " (nonsense output)" if run.output_check_failed else ""
    place = f": {run.place_in_matrix}" if run.place_in_matrix else ""
    return f"{run.model[-70:]} on {run.hardware.get('device') or run.gpu}{place}{warning}"


def _status_suffix(point: Point, separator: str) -> str:
    return f"{separator}not valid" if not point.valid else f"{separator}saturated" if point.saturated else ""


def _draw_curve(axes: Axes, points: Sequence[Point], figure: str, colour: str) -> None:
    values = [point.figure(figure) for point in points]
    valid = [(point.load.value, value) for point, value in zip(points, values, strict=True) if point.valid]
    axes.plot([load for load, _ in valid], np.array([value for _, value in valid], dtype=float), color=colour)
    for point, value in zip(points, values, strict=True):
        if value is None:
            continue
        low, high = (value if end is None else end for end in point.intervals.get(figure, (None, None)))
        axes.vlines(point.load.value, low, high, color=colour, linewidth=1)
        face = "white" if figure in point.unsupported else colour
        axes.plot(point.load.value, value, "o" if point.valid else "x", color=colour, markerfacecolor=face)


def _label_loads(axes: Axes, points: Sequence[Point]) -> None:
    loads = [point.load.value for point in points]
    if loads[-1] >= 16 * loads[0]:
        axes.set_xscale("log")
        axes.minorticks_off()
    shown = points[:: 1 + len(points) // 13]
    labels = [f"{point.load.value:g}" + (_status_suffix(point, "\n") if len(shown) <= 6 else "") for point in shown]
    axes.set_xticks([point.load.value for point in shown], labels)
    axes.set_xlabel(_LOAD_LABELS[points[0].load.kind])


def save(figure: Figure, path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, dpi=110)
