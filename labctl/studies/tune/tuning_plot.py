"""The plot of a search for the best settings."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from labctl.core.results import Run
from labctl.store.run_plots import COLOURS, STYLE
from labctl.studies.tune import Tune
from labctl.studies.tune.tune_summary import outcome_text


@matplotlib.rc_context(STYLE)
def tuning(run: Run) -> Figure:
    """The trials in order, and how much each setting mattered if there were enough trials to tell."""
    assert run.tuning
    trials, importance = run.tuning.trials, run.tuning.importance
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(f"Tuning {run.model[-70:]} on {run.gpu}")
    history = figure.add_subplot(1, 3, (1, 2 if importance else 3))
    for outcome, marker, colour in (
        ("measured", "o", COLOURS[0]),
        ("verified", "D", COLOURS[0]),
        ("pruned", "v", "grey"),
        ("crashed", "x", COLOURS[5]),
        ("invalid", "+", COLOURS[5]),
    ):
        if some := [each for each in trials if outcome_text(each) == outcome]:
            places = [each.number + 1 for each in some], [each.score for each in some]
            history.plot(*places, marker, color=colour, label=outcome, clip_on=False)
    per_gpu = Tune.restore(run.spec).objective == "cost" and any(trial.gpus > 1 for trial in trials)
    predicted = {
        each.number + 1: each.predicted_per_s / (each.gpus if per_gpu else 1) for each in trials if each.predicted_per_s
    }
    if predicted:
        style: dict[str, Any] = {"color": COLOURS[1], "fillstyle": "none", "markersize": 12}
        history.plot(list(predicted), list(predicted.values()), "o", label="predicted before the start", **style)
    best = np.maximum.accumulate([each.score for each in trials])
    history.step(np.arange(len(best)) + 1, best, where="post", color=COLOURS[0], linewidth=1, label="best so far")
    if defaults := next((each for each in trials if not each.settings), None):
        history.axhline(defaults.score, color="black", linestyle="--", linewidth=1, label="defaults")
    title = f"History ({run.tuning.simulated} settings were simulated)" if run.tuning.simulated else "History"
    unit = "requests/s for each GPU" if per_gpu else "requests/s"
    history.set(title=title, xlabel="Trial", ylabel=f"Capacity ({unit})")
    history.set(xlim=(0.5, len(trials) + 0.5), ylim=(0, 1.1 * max([best[-1], *predicted.values()]) or 1))
    history.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside lower center", ncols=8)
    if importance:
        weights = figure.add_subplot(1, 3, 3)
        weights.barh(list(importance)[::-1], [100 * share for share in importance.values()][::-1], color=COLOURS[0])
        weights.set(title="Importance", xlabel="Share (%)")
    return figure
