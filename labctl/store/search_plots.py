"""The plots of `size` and `tune`."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from labctl.core.results import Run
from labctl.store.run_plots import COLOURS, STYLE


@matplotlib.rc_context(STYLE)
def capacity(runs: Sequence[Run]) -> Figure:
    """Each probe, and the capacity with its interval."""
    figure = Figure(figsize=(10, 4.2))
    axes = figure.subplots(gridspec_kw={"left": 0.07, "right": 0.75, "bottom": 0.13})
    for run, colour in zip(runs, COLOURS * len(runs), strict=False):
        probes = [point for point in run.points if point.load.rate]
        areas = [10 + 4 * np.sqrt(point.ok + point.failed) for point in probes]
        shares = [100 * (point.slo_attainment or 0) for point in probes]
        axes.scatter([point.load.value for point in probes], shares, areas, color=colour, alpha=0.6, linewidths=0)
        if (found := run.capacity) and found.per_s:
            axes.axvline(found.per_s, color=colour, label=f"{run.gpu}: {found.per_s:.3g} requests/s")
            axes.axvspan(found.interval[0] or 0, found.interval[1] or 0, color=colour, alpha=0.12, linewidth=0)
    axes.axhline(runs[0].spec["percentile"], color="black", linestyle="--", linewidth=1, label="SLO")
    axes.set(title=f"Capacity of {runs[0].model[-70:]}, with its 95% interval", ylim=(-3, 104))
    axes.set_xlim(0, 2 * max((run.capacity and run.capacity.per_s) or 0 for run in runs) or axes.get_xlim()[1])
    axes.set(xlabel="Rate of a probe (requests/s); larger dots had more requests", ylabel="Within the SLO (%)")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure


@matplotlib.rc_context(STYLE)
def tuning(run: Run) -> Figure:
    """The trials in order, and how much each setting mattered."""
    assert run.tuning
    trials, importance = run.tuning.trials, run.tuning.importance
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(f"Tuning {run.model[-70:]} on {run.gpu}")
    history, weights = figure.subplots(1, 2, width_ratios=[5, 2])
    for outcome, marker, colour in (
        ("measured", "o", COLOURS[0]),
        ("pruned", "v", "grey"),
        ("crashed", "x", COLOURS[5]),
        ("invalid", "+", COLOURS[5]),
    ):
        if some := [each for each in trials if each.outcome == outcome]:
            places = [each.number + 1 for each in some], [each.score for each in some]
            history.plot(*places, marker, color=colour, label=outcome, clip_on=False)
    best = np.maximum.accumulate([each.score for each in trials])
    history.step(np.arange(len(best)) + 1, best, where="post", color=COLOURS[0], linewidth=1, label="best so far")
    if defaults := next((each for each in trials if not each.settings), None):
        history.axhline(defaults.score, color="black", linestyle="--", linewidth=1, label="defaults")
    each = " for each GPU" * (run.spec["objective"] == "cost" and any(trial.gpus > 1 for trial in trials))
    history.set(title="History", xlabel="Trial", ylabel=f"Capacity (requests/s{each})", ylim=(0, 1.1 * best[-1] or 1))
    history.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower center", ncols=6)
    if importance:
        weights.barh(list(importance)[::-1], [100 * share for share in importance.values()][::-1], color=COLOURS[0])
        weights.set(title="Importance", xlabel="Share (%)")
    else:
        weights.text(0.5, 0.5, "Too few trials to tell\nwhich setting matters", ha="center", color="grey")
        weights.set_axis_off()
    return figure
