"""The failures that reach the user as one message, and the exit status of each."""

import contextlib
from collections.abc import Iterable, Iterator


class LabError(Exception):
    """The work failed. The message says why and, where it can, what to change."""

    exit_status = 1


class InputError(LabError):
    """An option, a file or a model name is wrong."""

    exit_status = 2


class CrashError(LabError):
    """The engine itself failed, and would fail again with the same settings."""


class PreemptedError(LabError):
    """The engine's node or pod was taken away. Trying again can help."""

    exit_status = 75  # EX_TEMPFAIL


@contextlib.contextmanager
def explaining_os_errors(what: str, advice: str = "", kind: type[LabError] = InputError) -> Iterator[None]:
    """Turns an OSError into a message such as "cannot write a.csv: Permission denied; choose another --output"."""
    try:
        yield
    except OSError as error:
        raise kind(f"{what}: {error.strerror or error}" + (f"; {advice}" if advice else "")) from error


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a misspelt `word`. It is empty if no choice is similar."""
    import difflib

    close = difflib.get_close_matches(word, list(choices), n=1)
    return f"; did you mean {close[0]}?" if close else ""
