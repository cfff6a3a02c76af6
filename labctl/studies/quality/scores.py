"""What one variant predicted and answered. It is stored with its run, and compared with the reference's later."""

import gzip
import zlib
from pathlib import Path

import msgspec

from labctl.core.errors import LabError
from labctl.core.results import Run
from labctl.files.atomic import write
from labctl.serving.next_token import Prediction

_FILE = "quality.json.gz"


class Answer(msgspec.Struct):
    # The row's place in the file of prompts.
    where: str
    text: str
    correct: bool
    # Whether it ended at the token limit.
    cut: bool


class Scores(msgspec.Struct):
    # For each text, a prediction at each position.
    predictions: list[list[Prediction]]
    # A second pass over some of the texts. The others have an empty list.
    repeated: list[list[Prediction]]
    # For each row that has an expected answer.
    answers: list[Answer] = []


def write_scores(run_folder: Path, scores: Scores) -> None:
    write(run_folder / _FILE, gzip.compress(msgspec.json.encode(scores), compresslevel=3))


def read_scores(run: Run) -> Scores:
    path = Path(run.path, _FILE)
    try:
        return msgspec.json.decode(gzip.decompress(path.read_bytes()), type=Scores)
    except (OSError, EOFError, zlib.error, msgspec.DecodeError) as error:
        raise LabError(f"cannot read {path}: {error}") from error
