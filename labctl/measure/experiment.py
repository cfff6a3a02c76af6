"""One run from start to end: check the workload, start the server, store each point, and record how the run ended."""

import contextlib
import platform
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from labctl import __version__
from labctl.checkpoints import folders
from labctl.checkpoints.selectors import INFO, NAME
from labctl.core.errors import InputError, LabError
from labctl.core.progress import Progress
from labctl.core.results import Checkpoint, Run
from labctl.core.timestamps import now
from labctl.engines import engine_of
from labctl.files.atomic import checksum
from labctl.measure import external_tools, preflight
from labctl.measure.answer_check import check_schemas
from labctl.measure.load_tester import LoadTester
from labctl.measure.loadgen.pool import WorkerPool
from labctl.measure.point_attempt import Measurement
from labctl.serving.server import Server, Site
from labctl.spec.load import PointOptions, WorkloadOptions
from labctl.store import run_folders
from labctl.workload import inputs
from labctl.workload.conversations import Workload


def seed_of(spec: WorkloadOptions) -> int:
    return secrets.randbits(32) if spec.seed is None else spec.seed


def read_files(spec: WorkloadOptions, seed: int) -> inputs.WorkloadFiles:
    """Reads the prompts or the trace, and checks that the load tool can send them."""
    files = inputs.read_files(spec, seed)
    check_schemas(spec.body, "--body")
    for prompt in files.prompts:
        if prompt.fields:
            check_schemas(prompt.fields, prompt.where)
    if isinstance(spec, PointOptions) and spec.load_tool != "builtin":
        external_tools.check_files(spec, files)
    return files


def check_engine(spec: WorkloadOptions, files: inputs.WorkloadFiles) -> None:
    """Checks that the engine of one variant can serve the requests."""
    if spec.gpu:
        engine_of(spec).check_requests(spec, files.has_media, [each.fields or {} for each in files.prompts])


class Experiment:
    """One model on one GPU or endpoint. Creating it checks all that can be checked before the server starts."""

    def __init__(
        self, spec: WorkloadOptions, site: Site, files: inputs.WorkloadFiles, seed: int, progress: Progress
    ) -> None:
        self.spec, self.site, self.progress = spec, site, progress
        workload = inputs.build_workload(spec, files, seed, site.on_cpu, site.tokenizer)
        notes = inputs.notes_on(files, workload)
        for line in filter(None, (files.trace_timing, *notes)):
            progress.say(line)
        self._workload = external_tools.without_repeats(spec, workload) if isinstance(spec, PointOptions) else workload
        self._longest = inputs.longest(self._workload, site.tokenizer, spec.request_kind)
        self._longest.check(site.context_tokens)
        if not spec.url:  # A server that already runs may have another chat template than the tokenizer's.
            inputs.check_room(self._workload)
        self.tool = external_tools.install(spec.load_tool, progress.say)

        self.run = self._new_run(notes)
        # The points measured by this process, by their number in the run.
        self.measurements: dict[int, Measurement] = {}
        # Why the run is not complete: a LabError, or KeyboardInterrupt.
        self.error: BaseException | None = None

    @property
    def request_tokens(self) -> int:
        """The context that the server must have for each request."""
        wanted = self.spec.context_factor * self._longest.tokens + inputs.uncounted_tokens(
            self._workload, self.spec.body
        )
        return min(wanted, self.site.context_tokens or wanted)

    @property
    def workload(self) -> Workload:
        return self._workload

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def has_new_results(self) -> bool:
        """Whether there is something to plot. After Ctrl-C the user does not want to wait for that."""
        return bool(self.measurements or self.run.tuning) and self.run.status != "interrupted"

    def resume(self, run: Run) -> None:
        """Continues a run that was cut off, after its last complete point."""
        run.points = [point for point in run.points if not point.cut_short]
        cause = (run.error or "its pod was lost").splitlines()[0]
        run.notes.append(f"Resumed after {len(run.points)} point(s): {cause}.")
        run.status, run.error, run.finished, run.tuning = "running", None, None, None
        self.run = run

    @contextlib.contextmanager
    def recording(self, store: Path | None = None) -> Iterator[None]:
        """The run has a folder in the store while this lasts. An error inside it becomes the run's status."""
        run, earlier = self.run, list(self.run.points)
        with run_folders.RunFolder(store or run_folders.root(self.spec.results), run) as self._folder:
            with self.catching_errors():
                yield
            if isinstance(self.error, InputError) and not (earlier or self.measurements or run.tuning or run.benchmark):
                self._folder.discard()
                return
            with self.catching_errors():
                run.status, run.finished = run.status if self.error else "complete", now()
                self.save()
        # A point that the disk had no room for still reaches the caller.
        run.points = earlier + [measurement.point for measurement in self.measurements.values()]

    @contextlib.contextmanager
    def catching_errors(self) -> Iterator[None]:
        """Turns an error into the run's status. Only the first error is kept."""
        try:
            yield
        except (KeyboardInterrupt, LabError, OSError) as error:
            if not self.error:
                self.error = (
                    LabError(f"cannot continue the run in {self.run.path}: {error}")
                    if isinstance(error, OSError)
                    else error
                )
                self.run.status = "failed" if isinstance(error, LabError) else "interrupted"
                self.run.error = str(self.error) or "stopped by a signal"

    @contextlib.contextmanager
    def load_tester(self, settings: Mapping[str, Any] | None = None) -> Iterator[LoadTester]:
        """The server runs while this lasts. `settings` override those of the spec."""
        run = self.run
        with WorkerPool() as pool, self.site.serving(self.request_tokens, self.path / "logs", settings or {}) as server:
            tester = LoadTester(self.spec, server, pool, self._workload, self.site.tokenizer, self.progress)
            if run.engine_settings or run.points:  # The server may have cached what an earlier attempt sent.
                tester.synthetic_sent = secrets.randbits(24)
                tester.prompts_sent = sum(point.ok + point.failed for point in run.points)
            self._record_server(server)
            tester.price_per_hour = run.price_per_hour
            preflight.check_and_adapt(tester, self._longest)
            run.notes += [note for note in server.notes if note not in run.notes]
            yield tester

    @contextlib.contextmanager
    def serving(self, settings: Mapping[str, Any]) -> Iterator[Server]:
        """The server runs while this lasts, for a study that sends no load."""
        with self.site.serving(self.request_tokens, self.path / "logs", settings) as server:
            self._record_server(server)
            self.run.notes += [note for note in server.notes if note not in self.run.notes]
            yield server

    def store(self, measurement: Measurement) -> None:
        """The records are written first, so that the manifest never lists a point that has none."""
        from labctl.store import record_files

        number = len(self.run.points)
        self.measurements[number] = measurement
        record_files.write_records(record_files.records_path(self.path, number), measurement.columns.records)
        if measurement.samples:
            record_files.write_samples(record_files.telemetry_path(self.path, number), measurement.samples)
        self.run.points.append(measurement.point)
        self.save()

    def save(self) -> None:
        self._folder.save()

    def _new_run(self, notes: list[str]) -> Run:
        spec, site, workload = self.spec, self.site, self._workload
        # The stored spec is of this run alone, with the lengths that the site's defaults gave it.
        stored = spec.public() | {"model": [site.model], "tool": spec.load_tool}
        if not workload.trace:
            stored["output_tokens"] = workload.output_tokens or None
            stored["input_tokens"] = None if workload.prompts else workload.input_tokens
        versions = {"labctl": __version__, "python": platform.python_version()}
        return Run(
            study=spec.name,
            model=site.model,
            gpu=spec.site,
            variant=spec.variant,
            workload=spec.workload,
            varied=spec.varied,
            engine=spec.engine,
            tool=spec.load_tool,
            seed=workload.seed,
            spec=stored,
            notes=notes,
            inputs={name: str(checksum(path))[:8] for name in ("prompts", "trace") if (path := getattr(spec, name))},
            model_revision=site.revision,
            checkpoint=self._checkpoint(),
            versions=versions | ({spec.load_tool: self.tool.version} if self.tool else {}),
        )

    def _checkpoint(self) -> Checkpoint | None:
        copies = self.spec.copies
        for name in filter(None, (self.spec.adapter, self.site.model)):
            if NAME.fullmatch(Path(name).name) and (files := Path(copies.get(name, name))).is_dir():
                return folders.read(Path(name), files, Path(copies.get(f"{name}/{INFO}", files / INFO)))
        return None

    def _record_server(self, server: Server) -> None:
        run = self.run
        server.settings |= {"adapter": self.spec.adapter} if self.spec.adapter else {}
        run.engine, run.engine_settings, run.hardware = server.engine, server.settings, server.hardware
        run.versions |= server.versions
        run.output_check_failed |= server.output_check_failed
        if price := self.spec.price.get(run.gpu):
            run.price_per_hour = price * server.gpu_count
