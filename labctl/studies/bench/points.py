"""`labctl bench`: a model at each load."""

from labctl.measure import external_tools
from labctl.measure.experiment import Study, Work


def _measure(work: Work) -> None:
    plan = work.plan
    if not (loads := list(enumerate(plan.spec.loads))[len(work.folder.run.points) :]):
        return
    with work.measuring() as measurer:
        for number, load in loads:
            if plan.tool:
                measurement = external_tools.measure(
                    measurer, plan.tool, load, work.folder.path / "tool" / f"{number:03}"
                )
            else:
                measurement = measurer.measure(load)
            work.store(measurement)
            work.progress.measured(measurement.point)
            if measurement.error:
                raise measurement.error


def _plot(work: Work) -> None:
    from labctl.store import run_plots

    run, folder = work.folder.run, work.folder.path / "plots"
    run_plots.plot_run(run, work.plan.spec.slo, folder / "summary.png")
    for number, each in work.measurements.items():
        run_plots.save(run_plots.timeline(run, each.point, each.columns, each.samples), folder / f"{number:03}.png")


STUDY = Study(_measure, _plot)
