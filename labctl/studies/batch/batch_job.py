"""One batch from start to end: read the input, get the answers, write the output."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from labctl.core.errors import InputError, LabError, explaining_os_errors
from labctl.core.progress import Progress
from labctl.files.table_writer import XLSX_ROWS, output_format
from labctl.sites.choice import site_for
from labctl.studies.batch import Batch, answer_reuse
from labctl.studies.batch.batch_input import BatchInput, InputSnapshot, take_snapshot
from labctl.studies.batch.batch_output import BatchOutput
from labctl.studies.batch.batch_summary import BatchResult, ModelTotals
from labctl.studies.batch.model_runner import answer_rows
from labctl.studies.batch.request_file import RequestEncoder


@dataclass
class BatchJob:
    spec: Batch
    snapshot: InputSnapshot
    output: BatchOutput
    # By model: where its answers are stored, and why it stopped early, if it did.
    folders: dict[str, Path] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    _marker: Path | None = None

    def begin(self) -> None:
        self.spec, self._marker = answer_reuse.resume_or_begin(self.spec)

    def run_locally(self, progress: Progress) -> None:
        """Uses an engine on this machine, or a URL. A model that fails does not stop the others."""
        sites, failures = {}, []

        @contextlib.contextmanager
        def recording_errors(model: str) -> Iterator[None]:
            try:
                yield
            except LabError as error:
                failures.append(error)
                self.errors[model] = str(error)
            except OSError as error:
                raise LabError(f"cannot save the answers in {self.folders.get(model)}: {error.strerror}") from error

        for model in self.spec.model:
            with recording_errors(model):
                sites[model] = site_for(self.spec, model, progress.say)
        if not sites:
            raise failures[0]
        self.begin()
        for model, site in sites.items():
            self.folders[model] = answer_reuse.answer_folder(self.spec, site.model, site.fingerprint)
        for model, site in sites.items():
            with recording_errors(model):
                answer_rows(self.spec, site, self.folders[model], progress)

    def write_output(self) -> BatchResult:
        """Writes the answers that are stored so far."""
        totals = [ModelTotals(model=each, gpu=self.spec.site, error=self.errors.get(each)) for each in self.spec.model]
        advice = "the answers are saved, so the same command will reuse them"
        with explaining_os_errors(f"cannot write {self.output.path}", advice, LabError):
            return self.output.write(self.snapshot, totals, self.folders)

    def finish(self, result: BatchResult) -> None:
        """Ends the batch, unless a retry may answer more rows. The same command then sends every row to a URL again."""
        if self._marker and all(each.failed == each.withheld for each in result.models):
            answer_reuse.mark_finished(self._marker)


@contextlib.contextmanager
def open_batch(spec: Batch, source: BatchInput, output_path: Path, force: bool = False) -> Iterator[BatchJob]:
    """Checks the input and the output files. The job's copy of the input exists until the block ends."""
    suffix, output = output_format(output_path), BatchOutput(output_path, source.table.path, force)
    with tempfile.TemporaryDirectory() as folder:
        with explaining_os_errors(f"cannot copy the input to {folder}", "set TMPDIR to use another folder", LabError):
            snapshot = take_snapshot(source, Path(folder), RequestEncoder(spec))
        if suffix == ".xlsx" and snapshot.row_count > XLSX_ROWS:
            raise InputError(f"{snapshot.row_count:,} rows are too many for an xlsx file; write a .csv")
        models = list(dict.fromkeys(spec.model))
        yield BatchJob(
            spec.changed(prompts=snapshot.request_file, rows=snapshot.row_count, model=models), snapshot, output
        )
