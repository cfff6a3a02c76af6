"""The API's jobs. Each has its own folder. They run one at a time, and resume after a restart."""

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
from labctl.files.table_reader import TableFile
from labctl.lab.cluster import Cluster
from labctl.lab.lab_file import read_lab
from labctl.models import hub
from labctl.store import run_folders
from labctl.studies.batch import Batch, cluster_batch
from labctl.studies.batch.batch_input import BatchInput, read_models
from labctl.studies.batch.batch_job import BatchJob, open_batch
from labctl.studies.batch.batch_summary import BatchResult

MAX_MODELS = 100


class ApiJob(msgspec.Struct, kw_only=True):
    job_id: str
    status: Literal["queued", "running", "complete", "failed"] = "queued"
    models: list[str]
    rows: int = 0
    error: str | None = None
    # How the file is read, and the options that override the server's.
    format: str
    column: str
    encoding: str
    expected: str | None
    options: dict[str, Any]
    notes: list[str] = []
    progress: str | None = None
    result: BatchResult | None = None


class _JobProgress(Progress):
    """Shows the progress in the job's status."""

    def __init__(self, job: ApiJob) -> None:
        self._job = job

    def say(self, message: str) -> None:
        self._job.progress = message

    def advance(self, label: str, share: float, finished: int, failed: int, in_flight: int) -> None:
        self._job.progress = f"{label}: {finished} done, {failed} failed"

    def show_states(self, states: dict[str, workflow_watch.TaskState]) -> None:
        self.say("; ".join(", ".join(filter(None, (each.activity, each.detail))) for each in states.values()))


class JobQueue:
    def __init__(self, spec: Batch, lab_file: Path, say: Callable[[str], None]) -> None:
        """`spec` holds the options that apply to every job."""
        if spec.trusts_remote_code:
            raise InputError(
                "the API never runs a model's own code, because its clients choose the models; remove trust_remote_code"
            )
        self._spec, self._lab_file, self._say = spec, lab_file, say
        self._lab = read_lab(lab_file) if spec.on_cluster else None
        self._root = run_folders.root(spec.results) / "api"
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = filelock.FileLock(self._root / "lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"another `labctl api` is using {self._root}; stop it, or pass another --results"
            ) from None
        except OSError as error:
            raise InputError(f"cannot write {self._root}: {error.strerror}") from error
        stored = (msgspec.json.decode(path.read_bytes(), type=ApiJob) for path in sorted(self._root.glob("*/job.json")))
        self.jobs = {job.job_id: job for job in stored}
        self._running: dict[str, BatchJob] = {}
        self._job_added, self._output_lock = threading.Event(), threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._run_forever, daemon=True).start()

    def submit(self, prompts: BinaryIO, name: str, model_list: BinaryIO, fields: Mapping[str, Any]) -> ApiJob:
        """Checks the upload and queues the job. The upload's `name` is used only to find its format."""
        job_id = f"{datetime.now(UTC):%Y%m%d-%H%M%S%f}-{secrets.token_hex(8)}"
        (folder := self._root / job_id).mkdir()
        try:
            match = re.search(r"(\.[a-z0-9]{1,10})?(\.gz)?$", name[-30:].lower())
            suffix = (match and match[0]) or ".csv"
            for source, target in ((prompts, f"input_csv{suffix}"), (model_list, "model_list_txt")):
                with (folder / target).open("wb") as copy:
                    shutil.copyfileobj(source, copy)
            own = {name: fields[name] for name in ("column", "encoding", "expected")}
            options = {name: value for name, value in fields.items() if name not in own and value is not None}
            job = ApiJob(
                job_id=job_id, models=read_models(folder / "model_list_txt"), format=suffix, options=options, **own
            )
            with self._open_batch(job) as batch:
                job.rows, job.notes = batch.snapshot.row_count, batch.snapshot.notes
        except BaseException as error:
            shutil.rmtree(folder)
            raise InputError(self._without_paths(str(error))) if isinstance(error, InputError) else error from None
        self._save(job)
        self.jobs = self.jobs | {job_id: job}
        self._job_added.set()
        return job

    def write_output(self, job: ApiJob) -> None:
        """If the job is running, writes its output with the answers so far."""
        with self._output_lock:
            if batch := self._running.get(job.job_id):
                result = batch.write_output()
                # Clients see only file names, never the server's paths.
                result.output, result.page = Path(result.output).name, Path(result.page).name
                result.errors = result.errors and Path(result.errors).name
                result.warnings = result.warnings and Path(result.warnings).name
                for each in result.models:
                    each.error = each.error and self._without_paths(each.error)
                job.result = result

    def folder(self, job: ApiJob) -> Path:
        return self._root / job.job_id

    def _open_batch(self, job: ApiJob) -> contextlib.AbstractContextManager[BatchJob]:
        if len(job.models) > MAX_MODELS:
            raise InputError(f"a job may have at most {MAX_MODELS} models")
        if not self._spec.url and (
            invalid := next((model for model in job.models if not hub.is_only_an_id(model)), None)
        ):
            raise InputError(f"{invalid[:100]!r} is not a hub id such as Qwen/Qwen3-8B")
        folder = self.folder(job)
        # The tag keeps its answers apart from those of any other job, also on the lab's shared volume.
        own = {"model": job.models, "results": folder, "tag": [job.job_id]}
        shared = self._spec.as_file(self._spec.explicit - {"results"})
        source = BatchInput(TableFile(folder / f"input_csv{job.format}", job.encoding), job.column, job.expected)
        output = folder / f"answers{source.default_output_format}"
        # Only the server writes in a job's folder, and it may be restarted without its record of outputs.
        return open_batch(Batch.parse(job.options | own, shared), source, output, force=True)

    def _run_forever(self) -> None:
        while True:
            self._job_added.clear()
            if not (job := next((each for each in self.jobs.values() if each.status in ("queued", "running")), None)):
                self._job_added.wait()
                continue
            job.status = "running"
            try:
                self._run(job)
            except Exception as error:  # The next job must run, however this one fails.
                job.error = (
                    self._without_paths(str(error))
                    if isinstance(error, LabError)
                    else "internal error; see the server's log"
                )
                self._say(f"Job {job.job_id}: {error if isinstance(error, LabError) else traceback.format_exc()}")
            self._running.pop(job.job_id, None)
            job.status, job.progress = "failed" if job.error else "complete", None
            with contextlib.suppress(OSError):
                self._save(job)

    def _run(self, job: ApiJob) -> None:
        with self._open_batch(job) as batch:
            self._running[job.job_id] = batch
            if self._lab:
                cluster = Cluster.of(self._lab, self._lab_file, self._say).for_new_work(self._lab_file)
                name = cluster_batch.submit(batch, cluster, self._lab)
                ended = workflow_watch.follow(cluster, name, _JobProgress(job).show_states)
                cluster_batch.collect(batch, cluster, name, ended)
            else:
                batch.run_locally(_JobProgress(job))
            self.write_output(job)
        if job.result and job.result.errors:
            job.error = f"{sum(each.failed for each in job.result.models)} answers are missing"

    def _save(self, job: ApiJob) -> None:
        write(self.folder(job) / "job.json", msgspec.json.encode(job))

    def _without_paths(self, message: str) -> str:
        return re.sub(rf"{re.escape(str(self._root))}/[\w-]+/", "", message)
