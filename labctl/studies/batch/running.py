"""A whole batch, from the user's side."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from labctl.core.errors import InputError, LabError
from labctl.core.progress import Progress
from labctl.files.table_writer import XLSX_ROWS, output_format
from labctl.sites.choice import site_for
from labctl.studies.batch import Batch, answering, snapshot
from labctl.studies.batch.batch_files import Files, Outputs
from labctl.studies.batch.merging import Merged, Share, merge
from labctl.studies.batch.request_file import Encoder
from labctl.studies.batch.resuming import Resumption


@dataclass
class BatchJob:
    """`spec.prompts` is the sheet's prompts, checked and extracted."""

    spec: Batch
    files: Files
    sheet: snapshot.Snapshot
    shares: list[Share]
    outputs: Outputs
    resumption: Resumption

    def begin(self) -> None:
        self.spec = self.resumption.begin()

    def finish(self, merged: Merged) -> None:
        """After this, the same command asks a URL anew, unless rows are left that another try may answer."""
        if all(each.failed == each.withheld for each in merged.models):
            self.resumption.finish()

    def merged(self) -> Merged:
        """Of the answers that there are by now."""
        try:
            return merge(self.files, self.outputs, self.sheet, self.shares)
        except OSError as error:
            raise LabError(f"cannot write {self.files.output}: {error.strerror}; the answers are kept") from error


@contextlib.contextmanager
def prepared(spec: Batch, files: Files) -> Iterator[BatchJob]:
    kind, outputs = output_format(files.output), Outputs(files)
    with tempfile.TemporaryDirectory() as folder:
        try:
            sheet = snapshot.take(files.sheet, files.expected, Path(folder), Encoder(spec))
        except OSError as error:
            raise LabError(
                f"cannot copy the input to {folder}: {error.strerror}; TMPDIR names another place"
            ) from error
        if kind == ".xlsx" and sheet.count > XLSX_ROWS:
            raise InputError(f"{sheet.count:,} rows are more than xlsx holds; write a .csv")
        spec = spec.changed(prompts=sheet.prompts, rows=sheet.count, model=list(dict.fromkeys(spec.model)))
        yield BatchJob(spec, files, sheet, [Share(model, spec.site) for model in spec.model], outputs, Resumption(spec))


def answer_here(batch: BatchJob, progress: Progress) -> None:
    """On this machine's engine or on an endpoint. A model that fails does not stop the others."""
    sites, errors = {}, []

    @contextlib.contextmanager
    def alone(share: Share) -> Iterator[None]:
        try:
            yield
        except LabError as error:
            errors.append(error)
            share.error = str(error)
        except OSError as error:
            raise LabError(f"cannot keep the answers in {share.folder}: {error.strerror}") from error

    for share in batch.shares:
        with alone(share):
            sites[share.model] = site_for(batch.spec, share.model, progress.say)
    if not sites:
        raise errors[0]
    batch.begin()
    for share in batch.shares:
        if site := sites.get(share.model):
            share.folder = str(answering.folder_of(batch.spec, site.model, site.fingerprint))
    for share in batch.shares:
        if share.folder:
            with alone(share):
                answering.answer(batch.spec, sites[share.model], Path(share.folder), progress)
