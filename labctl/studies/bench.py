"""`labctl bench`: each model at each load, into the store."""

import contextlib
import platform
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from labctl import __version__
from labctl.adapters.loadgen.pool import Pool
from labctl.adapters.store import runs
from labctl.core.errors import InputError, LabError
from labctl.core.results import Run
from labctl.core.spec import Spec
from labctl.core.workload import Workload
from labctl.sites.server import Server, Site
from labctl.sites.url import UrlSite
from labctl.studies import inputs, probing
from labctl.studies.driver import Driver
from labctl.studies.measuring import Measurement, Measurer
from labctl.studies.progress import Progress


@dataclass
class Outcome:
    run: Run
    # Why the run is not complete: a LabError, or KeyboardInterrupt.
    error: BaseException | None = None

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Turn an error into the run's status. The first one stands."""
        try:
            yield
        except (KeyboardInterrupt, LabError, OSError) as error:
            if not self.error:
                self.error = (
                    LabError(f"cannot go on with {self.run.path}: {error}") if isinstance(error, OSError) else error
                )
                self.run.status = "failed" if isinstance(error, LabError) else "interrupted"
                self.run.error = str(self.error) or "stopped by a signal"


@dataclass(frozen=True)
class _Plan:
    site: Site
    workload: Workload
    longest: inputs.Longest


def bench(spec: Spec, progress: Progress) -> Iterator[Outcome]:
    """Every model is checked before the first is measured. One that then fails does not stop the rest."""
    seed = secrets.randbits(32) if spec.seed is None else spec.seed
    files = inputs.read_files(spec, seed)
    plans = [_plan(spec, model, files, seed, progress) for model in spec.model]
    for plan in plans:
        yield (outcome := _run(spec, plan, progress))
        if outcome.run.status == "interrupted":
            return


def _plan(spec: Spec, model: str, files: inputs.Files, seed: int, progress: Progress) -> _Plan:
    site: Site
    if spec.url:
        site = UrlSite(spec, model)
    else:
        from labctl.sites.local import LocalSite

        site = LocalSite(spec, model, progress.say)
    workload = inputs.build_workload(spec, files, seed, site.on_cpu, site.tokenizer)
    longest = inputs.longest(workload, site.tokenizer, spec.endpoint == "chat")
    longest.check(site.context_tokens)
    if not spec.url:  # A server that already runs may have another template than the tokenizer's.
        inputs.check_room(workload)
    return _Plan(site, workload, longest)


def _run(spec: Spec, plan: _Plan, progress: Progress) -> Outcome:
    workload = plan.workload
    # The stored spec is of this run alone, with the lengths that the site's defaults gave it.
    stored = spec.public() | {"model": [plan.site.model]}
    if not workload.trace:
        stored["output_tokens"] = workload.output_tokens
        stored["input_tokens"] = None if workload.prompts else workload.input_tokens
    run = Run(
        model=plan.site.model,
        gpu=spec.site,
        engine=spec.engine,
        tool=spec.tool,
        seed=workload.seed,
        spec=stored,
        model_revision=plan.site.revision,
        versions={"labctl": __version__, "python": platform.python_version()},
    )
    outcome = Outcome(run)
    measurements: list[Measurement] = []
    with runs.RunFolder(runs.root(spec.results), run) as folder:
        with outcome.noting_errors():
            _measure(spec, plan, folder, measurements, progress)
        if isinstance(outcome.error, InputError) and not measurements:
            folder.discard()
            return outcome
        if measurements and run.status != "interrupted":
            with outcome.noting_errors():  # The engine has stopped: plotting takes no GPU time.
                _plot(spec, run, folder.path, measurements)
        with outcome.noting_errors():
            run.status, run.finished = run.status if outcome.error else "complete", runs.now()
            folder.save()
    # A point that the disk had no room for still reaches the caller.
    run.points = [measurement.point for measurement in measurements]
    return outcome


def _measure(
    spec: Spec, plan: _Plan, folder: runs.RunFolder, measurements: list[Measurement], progress: Progress
) -> None:
    run, site = folder.run, plan.site
    needed_tokens = min(plan.longest.tokens, site.context_tokens or plan.longest.tokens)
    with Pool() as pool, site.serving(needed_tokens, folder.path / "logs") as server:
        _describe(run, server, spec)
        driver = Driver(spec, server, pool, site.tokenizer)
        workload = probing.calibrated(driver, plan.workload, plan.longest)
        measurer = Measurer(driver, workload, run.price_per_hour, progress)
        for load in spec.loads:
            measurements.append(measurement := measurer.measure(load))
            _store(folder, measurement)
            progress.measured(measurement.point)
            if measurement.error:
                raise measurement.error


def _describe(run: Run, server: Server, spec: Spec) -> None:
    run.engine, run.engine_settings = server.engine, server.settings
    run.hardware, run.notes = server.hardware, server.notes
    run.versions |= server.versions
    if price := spec.price.get(run.gpu):
        run.price_per_hour = price * server.gpu_count


def _store(folder: runs.RunFolder, measurement: Measurement) -> None:
    """The records go first, so that the manifest never lists a point that has none."""
    from labctl.adapters.store import tables

    number = len(folder.run.points)
    tables.write_records(tables.records_path(folder.path, number), measurement.columns.records)
    if measurement.samples:
        tables.write_samples(tables.telemetry_path(folder.path, number), measurement.samples)
    folder.run.points.append(measurement.point)
    folder.save()


def _plot(spec: Spec, run: Run, folder: Path, measurements: list[Measurement]) -> None:
    from labctl.adapters.store import plots

    plots.plot_run(run, spec.slo, folder / "plots" / "summary.png")
    for number, each in enumerate(measurements):
        plots.plot_point(run, each.point, each.columns, each.samples, folder / "plots" / f"{number:03}.png")
