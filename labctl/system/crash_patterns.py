"""How a program reports in its log that it is dying. `crash_logs` does the reading."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class CrashPatterns(NamedTuple):
    """Regular expressions for one program's log. Exceptions of Python and C++ are found without any."""

    # One line, with the group `text` and, if the log has them, `process` and `level`.
    line: str = r"(?P<text>.*)"
    # What a process logs before the traceback of the error that ends it.
    fatal: Sequence[str] = ()
    # Causes that come with no traceback, anywhere in the log. Group 1 is the cause.
    causes: Sequence[str] = ()
    # The same, but they count only at the end of the log. The most specific comes first.
    last_words: Sequence[str] = ()
    # Text in the log that does not say the cause clearly, and what to report for it.
    explanations: Mapping[str, str] = {}
    out_of_gpu_memory: Sequence[str] = ()
    # Exceptions that only report that another process has failed.
    follow_up_errors: Sequence[str] = ()

    def find_out_of_gpu_memory(self, text: str) -> re.Match[str] | None:
        return re.search("|".join(["CUDA out of memory", *self.out_of_gpu_memory]), text)
