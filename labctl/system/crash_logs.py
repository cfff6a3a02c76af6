"""Finds in a server's log why it died.

The cause is rarely at the end. One process fails first, and others follow with long tracebacks of their own.
A healthy start also logs errors, and a server may have survived other errors hours before.
"""

import re
from collections.abc import Sequence

from labctl.system.crash_patterns import CrashPatterns
from labctl.system.processes import last_lines

_COLOURS = re.compile(r"\x1b\[[\d;]*m")
_HARMLESS_LEVELS = ("DEBUG", "INFO", "WARNING")
_TRACEBACK = "Traceback (most recent call last):"
_CPP_EXCEPTION = r"^\s*what\(\):\s+(.*)"
# An error that nothing marks as fatal is the cause only if the log ends within this many lines of it.
_RECENT_LINES = 60
_MAX_CHARACTERS = 600
ANY_PROGRAM = CrashPatterns(last_words=(r"(^error: .*)",))


def explained(how: str, log: str, patterns: CrashPatterns = ANY_PROGRAM) -> str:
    """One line with `how` the server ended and the root cause, and then the end of the log."""
    cause = root_cause(log, patterns)
    if cause and (memory := patterns.find_out_of_gpu_memory(cause)):
        how += f", out of GPU memory ({cause[memory.start() :]})"
    elif cause:
        how += f": {cause}"
    end = last_lines(_COLOURS.sub("", log), 6 if cause else 12)
    heading = "\n  The end of its log:" if cause else ":"
    return f"{how}{heading}\n  {end}" if end else how


def root_cause(log: str, patterns: CrashPatterns) -> str | None:
    lines = [_parsed(line, patterns) for line in _COLOURS.sub("", log).splitlines()]
    texts = [text for _, text in lines]
    fatal = next((n for n, text in enumerate(texts) if any(re.match(each, text) for each in patterns.fatal)), None)
    cause: str | None
    if stated := _first_match(patterns.causes, texts[:fatal]):
        cause = stated
    elif fatal is not None:
        # Several workers write at once, so only the lines of the first one to fail are read.
        own = [text for process, text in lines[fatal:] if process == lines[fatal][0]]
        cause = next((error for _, error in _exceptions(own, patterns)), None)
    elif explanations := [meaning for text, meaning in patterns.explanations.items() if text in log]:
        cause = explanations[0]
    else:
        recent = [error for end, error in _exceptions(texts, patterns) if end >= len(texts) - _RECENT_LINES]
        cause = recent[-1] if recent else _first_match([*patterns.last_words, _CPP_EXCEPTION], texts[-_RECENT_LINES:])
    cause = cause or next(filter(patterns.find_out_of_gpu_memory, texts), None)
    return cause[:_MAX_CHARACTERS] if cause else None


def _parsed(line: str, patterns: CrashPatterns) -> tuple[str | None, str]:
    """The process that wrote the line, and its text. The text is empty if its level is lower than an error."""
    match = re.match(patterns.line, line)
    parts = match.groupdict() if match else {"text": line}
    is_harmless = parts.get("level") in _HARMLESS_LEVELS or parts["text"].partition(":")[0] in _HARMLESS_LEVELS
    return parts.get("process"), "" if is_harmless else parts["text"]


def _first_match(patterns: Sequence[str], texts: Sequence[str]) -> str | None:
    matches = (re.search(pattern, text) for pattern in patterns for text in texts)
    return next((match[1].strip() for match in matches if match), None)


def _exceptions(texts: list[str], patterns: CrashPatterns) -> list[tuple[int, str]]:
    """Each Python exception, with the number of its last line. A chain gives its last exception and the cause."""
    follow_up = "|".join(["CancelledError", "KeyboardInterrupt", *patterns.follow_up_errors])
    errors: list[tuple[int, str]] = []
    in_traceback, link = False, ""
    for number, text in enumerate(texts):
        if text.startswith(("The above exception was the direct cause", "During handling of the above exception")):
            link = "cause" if text.startswith("The above") else "context"
        elif text.endswith(_TRACEBACK):
            in_traceback = True
        elif in_traceback and re.match(r"[A-Za-z_][\w.]*(: |:?$)", text):
            error = " ".join([text, *_continuation(text, texts[number + 1 : number + 3])])
            if not re.search(follow_up, error):
                earlier = errors.pop()[1] if link and errors else ""
                errors.append((number, f"{error} (caused by {earlier})" if link == "cause" and earlier else error))
            in_traceback, link = False, ""
    return errors


def _continuation(error: str, following: list[str]) -> list[str]:
    """Some messages begin on the next line. pydantic names the field there, and then says what is wrong with it."""
    if "ValidationError: " not in error and not error.rstrip().endswith(":"):
        return []
    wanted = [text.strip() for text in following if "errors.pydantic.dev" not in text]
    return [text.partition(" [type=")[0] for text in wanted if text]
