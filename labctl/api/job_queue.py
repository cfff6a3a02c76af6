"""The API's jobs: a folder each, run one after another, and taken up again after a restart."""

import contextlib
import re
import secrets
import shutil
import threading
import traceback
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, Literal

import filelock
import msgspec

from labctl.cluster import workflow_watch
from labctl.core.errors import InputError, LabError
from labctl.core.progress import Progress
from labctl.files.atomic import write
from labctl.lab.cluster import Cluster
from labctl.lab.lab_file import read_lab
from labctl.models import hub
from labctl.store import run_folders
from labctl.studies.batch import Batch, clustered, running
from labctl.studies.batch.batch_files import Files, output_format
from labctl.studies.batch.merging import Merged
from labctl.studies.batch.model_list import read_models
from labctl.studies.batch.sheet import Sheet

MAX_MODELS = 100


class Job(msgspec.Struct, kw_only=True):
    job_id: str
    status: Literal["queued", "running", "complete", "failed"] = "queued"
    models: list[str]
    rows: int = 0
    error: str | None = None
    # How the file is read, and the options that are laid over the server's.
    format: str
    column: str
    encoding: str
    expected: str | None
    options: dict[str, Any]
    notes: list[str] = []
    progress: str | None = None
    result: Merged | None = None


class _Told(Progress):
    def __init__(self, job: Job) -> None:
        self._job = job

    def say(self, message: str) -> None:
        self._job.progress = message

    def advance(self, label: str, share: float, finished: int, failed: int, in_flight: int) -> None:
        self._job.progress = f"{label}: {finished} done, {failed} failed"

    def show_states(self, states: dict[str, workflow_watch.TaskState]) -> None:
        self.say("; ".join(", ".join(filter(None, (each.activity, each.detail))) for each in states.values()))


class Jobs:
    def __init__(self, spec: Batch, lab_file: Path, say: Callable[[str], None]) -> None:
        """`spec` holds what every job has in common."""
        if spec.trusts_remote_code:
            raise InputError("the API never runs a model's own code: its clients choose the models")
        self._spec, self._lab_file, self._say = spec, lab_file, say
        self._lab = read_lab(lab_file) if spec.on_cluster else None
        self._root = run_folders.root(spec.results) / "api"
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = filelock.FileLock(self._root / "lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another `labctl api` serves {self._root}") from None
        except OSError as error:
            raise InputError(f"cannot write {self._root}: {error.strerror}") from error
        stored = (msgspec.json.decode(path.read_bytes(), type=Job) for path in sorted(self._root.glob("*/job.json")))
        self.all = {job.job_id: job for job in stored}
        self._under_way: dict[str, running.BatchJob] = {}
        self._arrived, self._merging = threading.Event(), threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, sheet: BinaryIO, name: str, model_list: BinaryIO, fields: Mapping[str, Any]) -> Job:
        """Checks all that can be checked at once. Of the upload's `name`, only the format is taken."""
        job_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S%f}-{secrets.token_hex(8)}"
        (folder := self._root / job_id).mkdir()
        try:
            ending = re.search(r"(\.[a-z0-9]{1,10})?(\.gz)?$", name[-30:].lower())
            kind = (ending and ending[0]) or ".csv"
            for source, target in ((sheet, f"input_csv{kind}"), (model_list, "model_list_txt")):
                with (folder / target).open("wb") as copy:
                    shutil.copyfileobj(source, copy)
            own = {name: fields[name] for name in ("column", "encoding", "expected")}
            options = {name: value for name, value in fields.items() if name not in own and value is not None}
            job = Job(job_id=job_id, models=read_models(folder / "model_list_txt"), format=kind, options=options, **own)
            with self._prepared(job) as batch:
                job.rows, job.notes = batch.sheet.count, batch.sheet.notes
        except BaseException as error:
            shutil.rmtree(folder)
            raise InputError(self._scrubbed(str(error))) if isinstance(error, InputError) else error from None
        self._save(job)
        self.all = self.all | {job_id: job}
        self._arrived.set()
        return job

    def merge(self, job: Job) -> None:
        """Writes the output of a job that is under way, with the answers that it has by now."""
        with self._merging:
            if batch := self._under_way.get(job.job_id):
                merged = batch.merged()
                names = [
                    path and Path(path).name for path in (merged.output, merged.errors, merged.page, merged.warnings)
                ]
                for each in merged.models:
                    each.error = each.error and self._scrubbed(each.error)
                job.result = Merged(names[0] or "", names[1], names[2] or "", merged.models, names[3], merged.written)

    def folder(self, job: Job) -> Path:
        return self._root / job.job_id

    def _prepared(self, job: Job) -> contextlib.AbstractContextManager[running.BatchJob]:
        if len(job.models) > MAX_MODELS:
            raise InputError(f"a job has at most {MAX_MODELS} models")
        if not self._spec.url and (odd := next((model for model in job.models if not hub.is_only_an_id(model)), None)):
            raise InputError(f"{odd[:100]!r} is not a hub id such as Qwen/Qwen3-8B")
        folder = self.folder(job)
        # The tag keeps its answers apart from those of any other job, on the lab's share too.
        own = {"model": job.models, "results": folder, "tag": [job.job_id]}
        shared = self._spec.as_file(self._spec.explicit - {"results"})
        sheet = Sheet(folder / f"input_csv{job.format}", job.column, job.encoding)
        # Only the server writes in a job's folder, and it may be restarted without its record of outputs.
        files = Files(sheet, folder / f"answers{output_format(sheet.path, sheet.encoding)}", job.expected, force=True)
        return running.prepared(Batch.parse(job.options | own, shared), files)

    def _work(self) -> None:
        while True:
            self._arrived.clear()
            if not (job := next((each for each in self.all.values() if each.status in ("queued", "running")), None)):
                self._arrived.wait()
                continue
            job.status = "running"
            try:
                self._run(job)
            except Exception as error:  # Whatever one job does, the next must run.
                job.error = self._scrubbed(str(error)) if isinstance(error, LabError) else "the server failed"
                self._say(f"Job {job.job_id}: {error if isinstance(error, LabError) else traceback.format_exc()}")
            self._under_way.pop(job.job_id, None)
            job.status, job.progress = "failed" if job.error else "complete", None
            with contextlib.suppress(OSError):
                self._save(job)

    def _run(self, job: Job) -> None:
        with self._prepared(job) as batch:
            self._under_way[job.job_id] = batch
            if self._lab:
                cluster = Cluster.of(self._lab, self._lab_file, self._say).for_new_work(self._lab_file)
                name = clustered.submit(batch, cluster, self._lab)
                ended = workflow_watch.follow(cluster, name, _Told(job).show_states)
                clustered.collect(batch, cluster, name, ended)
            else:
                running.answer_here(batch, _Told(job))
            self.merge(job)
        if job.result and job.result.errors:
            job.error = f"{sum(each.failed for each in job.result.models)} answers are missing"

    def _save(self, job: Job) -> None:
        write(self.folder(job) / "job.json", msgspec.json.encode(job).decode())

    def _scrubbed(self, message: str) -> str:
        return re.sub(rf"{re.escape(str(self._root))}/[\w-]+/", "", message)
