"""The plot of a search for the capacity."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from labctl.core.results import Run
from labctl.store.run_plots import COLOURS, STYLE, labels_of
from labctl.studies.size import Size


@matplotlib.rc_context(STYLE)
def capacity(runs: Sequence[Run], among: Sequence[Run] = ()) -> Figure:
    """Each probe, and the capacity with its interval. `among` are all the runs of a report, which fix the colours."""
    figure = Figure(figsize=(10, 4.2))
    right = max(0.45, min(0.75, 0.81 - 0.007 * max(len(run.label) for run in runs)))  # The legend must fit.
    axes = figure.subplots(gridspec_kw={"left": 0.07, "right": right, "bottom": 0.13})
    labels = labels_of([*runs, *among])
    for run in runs:
        colour = COLOURS[labels.index(run.label) % len(COLOURS)]
        probes = [point for point in run.points if point.load.rate]
        areas = [10 + 4 * np.sqrt(point.ok + point.failed) for point in probes]
        shares = [100 * (point.slo_attainment or 0) for point in probes]
        axes.scatter([point.load.value for point in probes], shares, areas, color=colour, alpha=0.6, linewidths=0)
        if (result := run.capacity) and result.per_s:
            axes.axvline(result.per_s, color=colour, label=f"{run.label}: {result.per_s:.3g} requests/s")
            if curve := result.simulated_attainment:
                rates, attained = np.transpose(curve)
                axes.plot(rates, 100 * attained, ":", color=colour, label="simulated, verified at the dot")
            axes.axvspan(result.interval[0] or 0, result.interval[1] or 0, color=colour, alpha=0.12, linewidth=0)
    axes.axhline(Size.restore(runs[0].spec).percentile, color="black", linestyle="--", linewidth=1, label="SLO")
    axes.set(title=f"Capacity of {runs[0].model[-70:]}, with its 95% interval", ylim=(-3, 104))
    axes.set_xlim(0, 2 * max((run.capacity and run.capacity.per_s) or 0 for run in runs) or axes.get_xlim()[1])
    axes.set(
        xlabel="Rate (requests/s). Each dot is a measurement, and larger dots had more requests",
        ylabel="Within the SLO (%)",
    )
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure
