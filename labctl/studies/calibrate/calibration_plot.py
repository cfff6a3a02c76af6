"""The plot of a calibration: the latencies that its model predicts, against those that were measured."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from labctl.core.results import Run
from labctl.simulate.replay import MeasuredLoad
from labctl.store.run_plots import COLOURS, STYLE


@matplotlib.rc_context(STYLE)
def calibration(run: Run, loads: Sequence[MeasuredLoad]) -> Figure:
    assert run.calibration
    measured_s = np.hstack([each.latencies_s for each in loads])
    predicted_s = np.hstack([each.replay_s(run.calibration.model) for each in loads])
    is_fitted = np.hstack([each.is_fitted for each in loads])
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    figure.suptitle(f"Calibration of {run.model[-70:]} on {run.label}: one dot for each request")
    for row, (axes, name) in enumerate(zip(figure.subplots(1, 2), ("TTFT", "End-to-end latency"), strict=True)):
        for label, shown, colour in (("fitted", is_fitted, COLOURS[0]), ("held out", ~is_fitted, COLOURS[1])):
            axes.scatter(measured_s[row, shown], predicted_s[row, shown], 12, colour, alpha=0.6, lw=0, label=label)
        ends_s = 0.8 * np.nanmin(measured_s[row]), 1.25 * np.nanmax(measured_s[row])
        axes.plot(ends_s, ends_s, color="black", linestyle="--", linewidth=1, label="exact")
        axes.set(title=name, xlabel="Measured (s)", ylabel="Predicted (s)", xscale="log", yscale="log")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            axis.set_minor_formatter(NullFormatter())
        axes.legend(loc="upper left")
    return figure
