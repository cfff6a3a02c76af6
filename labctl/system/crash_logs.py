"""Finds why an engine died, in its log.

The cause is rarely at the end. vLLM's worker fails first, then its engine core and then its API server, each with
a long traceback. A healthy start logs errors too, and a server may have survived others hours before.
"""

import re
from collections.abc import Sequence

from labctl.system import processes

# Colours, the name of one of vLLM's processes, and the heading of its logger.
_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_LINE = re.compile(
    r"(?:\((?P<process>[^()]* pid=\d+)\) ?)?(?:(?P<level>[A-Z]+) \d\d-\d\d [\d:.]+ \[[^]]*\] ?)?"
    r"(?:\[rank\d+\]: ?)?(?P<text>.*)"
)
_HARMLESS = ("DEBUG", "INFO", "WARNING")
_TRACEBACK = "Traceback (most recent call last):"
# What vLLM logs before the traceback of an error that ends it.
_FATAL = re.compile(r"(WorkerProc|EngineCore) (failed to start|hit an exception|encountered a fatal error)")
# Causes that come with no traceback: Triton's about its model, and vLLM's about its flags or a worker that was killed.
_STATED = (
    r"failed to load '.*?: (\w+Error: .*?)(?:\\n\\nAt:|$)",
    r"^vllm[\w ]*: error: (.*)",
    r"(Worker proc .* died unexpectedly[^,]*)",
)
# Those that count only at the end of a log, the most telling first.
_STATED_LAST = (
    r"(GGML_ASSERT.*|\S+ failed: out of memory|failed to allocate .*)",
    r"(error loading model.*|error while handling argument.*|^error: .*)",  # llama.cpp.
    r"^\s*what\(\):\s+(.*)",  # An exception of C++.
)
_CORE_LOST = "engine core exited unexpectedly"
_OUT_OF_GPU_MEMORY = re.compile(
    # A healthy start logs the free memory too.
    r"CUDA out of memory|No available memory for the cache|Free memory on device .* is less than"
    r"|To serve at least one request|exceeds available Mamba cache"
)
# Errors that only tell of another process's.
_ECHO = re.compile(r"root cause|EngineDeadError|CancelledError|KeyboardInterrupt")
# An error that nothing marks as fatal is the cause only if the log ends within this many lines of it.
_RECENT_LINES = 60
_MOST_CHARACTERS = 600


def explained(how: str, log: str) -> str:
    """`how` it ended and the root cause, on one line, and then the end of the log."""
    cause = root_cause(log)
    if cause and (memory := _OUT_OF_GPU_MEMORY.search(cause)):
        how += f", out of GPU memory ({cause[memory.start() :]})"
    elif cause:
        how += f": {cause}"
    end = processes.last_lines(_COLOURS.sub("", log), 6 if cause else 12)
    heading = "\n  The end of its log:" if cause else ":"
    return f"{how}{heading}\n  {end}" if end else how


def root_cause(log: str) -> str | None:
    lines = [_parsed(line) for line in _COLOURS.sub("", log).splitlines()]
    texts = [text for _, text in lines]
    fatal = next((number for number, text in enumerate(texts) if _FATAL.match(text)), None)
    found: str | None
    if stated := _stated(_STATED, texts[:fatal]):
        found = stated
    elif fatal is not None:
        # Several workers write at once, so only the lines of the first to fail are read.
        own = [text for process, text in lines[fatal:] if process == lines[fatal][0]]
        found = next((error for _, error in _errors(own)), None)
    elif _CORE_LOST in log:
        found = "its engine core ended with no error of its own, as when the system kills it for lack of memory"
    else:
        recent = (error for end, error in reversed(_errors(texts)) if end >= len(texts) - _RECENT_LINES)
        found = next(recent, None) or _stated(_STATED_LAST, texts[-_RECENT_LINES:])
    found = found or next(filter(_OUT_OF_GPU_MEMORY.search, texts), None)
    return found[:_MOST_CHARACTERS] if found else None


def _parsed(line: str) -> tuple[str | None, str]:
    """The process that wrote it, and its text. What is logged below the level of an error has no text."""
    match = _LINE.match(line)
    assert match
    is_harmless = match["level"] in _HARMLESS or match["text"].partition(":")[0] in _HARMLESS
    return match["process"], "" if is_harmless else match["text"]


def _stated(patterns: Sequence[str], texts: Sequence[str]) -> str | None:
    matches = (re.search(pattern, text) for pattern in patterns for text in texts)
    return next((match[1].strip() for match in matches if match), None)


def _errors(texts: list[str]) -> list[tuple[int, str]]:
    """Each Python exception with the place where it ends. Of a chain, the last one and what caused it."""
    errors: list[tuple[int, str]] = []
    in_traceback, link = False, ""
    for number, text in enumerate(texts):
        if text.startswith(("The above exception was the direct cause", "During handling of the above exception")):
            link = "cause" if text.startswith("The above") else "context"
        elif text == _TRACEBACK:
            in_traceback = True
        elif in_traceback and re.match(r"[A-Za-z_][\w.]*(: |:?$)", text):
            error = " ".join([text, *_continuation(text, texts[number + 1 : number + 4])])
            if not _ECHO.search(error):
                earlier = errors.pop()[1] if link and errors else ""
                errors.append((number, f"{error} (caused by {earlier})" if link == "cause" and earlier else error))
            in_traceback, link = False, ""
    return errors


def _continuation(error: str, following: list[str]) -> list[str]:
    """pydantic names the field and says what is wrong with it on the next lines. Some messages begin there."""
    if "ValidationError: " not in error and not error.rstrip().endswith(":"):
        return []
    wanted = [text.strip() for text in following[:2] if "errors.pydantic.dev" not in text]
    return [text.partition(" [type=")[0] for text in wanted if text]
