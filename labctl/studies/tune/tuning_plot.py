"""The plot of a search for the best settings."""

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from labctl.core.results import Run
from labctl.store.run_plots import COLOURS, STYLE
from labctl.studies.tune import Tune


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
    per_gpu = Tune.restore(run.spec).objective == "cost" and any(trial.gpus > 1 for trial in trials)
    each = " for each GPU" if per_gpu else ""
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
