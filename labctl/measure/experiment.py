"""What every study does around its own part: check the plan, keep the run in the store, and start the server."""

import contextlib
import platform
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from labctl import __version__
from labctl.checkpoints import folders
from labctl.checkpoints.selectors import INFO, NAME
from labctl.core.errors import InputError, LabError
from labctl.core.progress import Progress
from labctl.core.results import Checkpoint, Run
from labctl.files.atomic import checksum
from labctl.measure import external_tools, preflight
from labctl.measure.driver import Driver
from labctl.measure.load_tester import CUT_SHORT, Measurement, Measurer
from labctl.measure.loadgen.pool import Pool
from labctl.serving.server import Server, Site
from labctl.spec.spec import Spec
from labctl.store import run_folders
from labctl.workload import inputs
from labctl.workload.conversations import Workload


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
class Plan:
    """One run, checked as far as it can be before its server starts."""

    spec: Spec
    site: Site
    workload: Workload
    longest: inputs.Longest
    tool: external_tools.Tool | None
    # On the cluster: the GPU time of all of this run's engines so far, those of earlier attempts included.
    gpu_seconds: Callable[[], dict[str, float]] = dict
    # How the prompts file or the trace was understood.
    notes: tuple[str, ...] = ()

    @property
    def request_tokens(self) -> int:
        """What the server must have room for in each request."""
        return min(self.longest.tokens, self.site.context_tokens or self.longest.tokens)


def plan(spec: Spec, site: Site, files: inputs.Files, seed: int, progress: Progress) -> Plan:
    workload = inputs.build_workload(spec, files, seed, site.on_cpu, site.tokenizer)
    notes = tuple(inputs.notes_on(files, workload))
    for line in filter(None, (files.trace_timing, *notes)):
        progress.say(line)
    workload = external_tools.without_repeats(spec, workload)
    longest = inputs.longest(workload, site.tokenizer, spec.endpoint == "chat")
    longest.check(site.context_tokens)
    if not spec.url:  # A server that already runs may have another template than the tokenizer's.
        inputs.check_room(workload)
    return Plan(spec, site, workload, longest, external_tools.installed(spec, progress.say), notes=notes)


def new_run(plan: Plan) -> Run:
    spec, workload = plan.spec, plan.workload
    # The stored spec is of this run alone, with the lengths that the site's defaults gave it.
    stored = spec.public() | {"model": [plan.site.model], "tool": spec.load_tool, "copies": {}}
    if not workload.trace:
        stored["output_tokens"] = workload.output_tokens
        stored["input_tokens"] = None if workload.prompts else workload.input_tokens
    return Run(
        study=spec.study,
        model=plan.site.model,
        gpu=spec.site,
        engine=spec.engine,
        tool=spec.load_tool,
        seed=workload.seed,
        spec=stored,
        notes=list(plan.notes),
        inputs={name: str(checksum(path))[:8] for name in ("prompts", "trace") if (path := getattr(spec, name))},
        model_revision=plan.site.revision,
        checkpoint=_checkpoint(spec, plan.site.model),
        versions={"labctl": __version__, "python": platform.python_version()}
        | ({spec.load_tool: plan.tool.version} if plan.tool else {}),
    )


def _checkpoint(spec: Spec, model: str) -> Checkpoint | None:
    for name in filter(None, (spec.adapter, model)):
        if NAME.fullmatch(Path(name).name) and (files := Path(spec.copies.get(name, name))).is_dir():
            return folders.read(Path(name), files, Path(spec.copies.get(f"{name}/{INFO}", files / INFO)))
    return None


def resumed(run: Run) -> Run:
    """A run that was cut off, ready to go on after its last whole point."""
    run.points = [point for point in run.points if CUT_SHORT not in point.problems]
    run.notes.append(f"Resumed after {len(run.points)} point(s): {(run.error or 'its pod was lost').splitlines()[0]}.")
    run.tuning = None
    run.status, run.error, run.finished = "running", None, None
    return run


@dataclass
class Work:
    """A run under way."""

    plan: Plan
    folder: run_folders.RunFolder
    progress: Progress
    # By the point's number.
    measurements: dict[int, Measurement] = field(default_factory=dict)

    @contextlib.contextmanager
    def measuring(self, settings: Mapping[str, Any] | None = None) -> Iterator[Measurer]:
        """The server runs for as long as this lasts, with `settings` over the spec's."""
        plan, run = self.plan, self.folder.run
        with (
            Pool() as pool,
            plan.site.serving(plan.request_tokens, self.folder.path / "logs", settings or {}) as server,
        ):
            driver = Driver(plan.spec, server, pool, plan.site.tokenizer)
            server.under_load_s = lambda: driver.under_load_s
            if run.engine_settings or run.points:  # The server may remember what an earlier attempt sent.
                driver.synthetic_sent = secrets.randbits(24)
                driver.prompts_sent = sum(point.ok + point.failed for point in run.points)
            _describe(run, server, plan.spec)
            workload = preflight.calibrated(driver, plan.workload, plan.longest)
            run.notes += [note for note in server.notes if note not in run.notes]
            yield Measurer(driver, workload, run.price_per_hour, self.progress)

    def store(self, measurement: Measurement) -> None:
        """The records go first, so that the manifest never lists a point that has none."""
        from labctl.store import record_files

        folder, number = self.folder, len(self.folder.run.points)
        self.measurements[number] = measurement
        record_files.write_records(record_files.records_path(folder.path, number), measurement.columns.records)
        if measurement.samples:
            record_files.write_samples(record_files.telemetry_path(folder.path, number), measurement.samples)
        folder.run.points.append(measurement.point)
        folder.save()


class Study(NamedTuple):
    measure: Callable[[Work], None]
    # Called once the engine has stopped, so that it takes no GPU time.
    write_up: Callable[[Work], None]


def carry_out(
    study: Study, plan: Plan, run: Run, progress: Progress, on_begin: Callable[[], None] = lambda: None
) -> Outcome:
    """Measure what `run` lacks. `on_begin` is called once it has its folder."""
    outcome, earlier = Outcome(run), list(run.points)
    with run_folders.RunFolder(run_folders.root(plan.spec.results), run) as folder:
        work = Work(plan, folder, progress)
        with outcome.noting_errors():
            on_begin()
            study.measure(work)
        run.gpu_seconds = plan.gpu_seconds()
        measured = work.measurements or run.tuning
        if isinstance(outcome.error, InputError) and not (earlier or measured or run.benchmark):
            folder.discard()
            return outcome
        if measured and run.status != "interrupted":
            with outcome.noting_errors():
                study.write_up(work)
        with outcome.noting_errors():
            run.status, run.finished = run.status if outcome.error else "complete", run_folders.now()
            folder.save()
    # A point that the disk had no room for still reaches the caller.
    run.points = earlier + [measurement.point for measurement in work.measurements.values()]
    return outcome


def _describe(run: Run, server: Server, spec: Spec) -> None:
    server.settings |= {"adapter": spec.adapter} if spec.adapter else {}
    run.engine, run.engine_settings, run.hardware = server.engine, server.settings, server.hardware
    run.versions |= server.versions
    run.output_check_failed |= server.output_check_failed
    if price := spec.price.get(run.gpu):
        run.price_per_hour = price * server.gpu_count
