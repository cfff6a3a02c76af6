"""The cause of a crash is found in the logs of real engines."""

from pathlib import Path

import pytest

from labctl.engines import ENGINES
from labctl.system import crash_logs

VLLM = ENGINES["vllm"].crash_patterns
LOGS = Path(__file__).parents[1] / "data" / "crashes"
SURVIVED = 'Traceback (most recent call last):\n  File "a.py", line 1\nValueError: a bad request\n'


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no-weights", ": RuntimeError: Cannot find any model weights with `/opt/models/noweights`"),
        ("unknown-flag", ": unrecognized arguments: --swap-space=4"),
        ("long-context", "max_model_len (100000) is greater than the derived max_model_len"),
        ("no-memory", ", out of GPU memory (No available memory for the cache blocks."),
        ("core-killed", ": its engine core ended with no error of its own"),
        ("worker-killed", "died unexpectedly"),
    ],
)
def test_the_first_line_has_the_root_cause(name, cause):
    log = SURVIVED + (LOGS / f"vllm-{name}.txt").read_text()
    assert cause in crash_logs.explained("exited with status 1", log, VLLM).splitlines()[0]


def test_an_error_that_the_server_survived_is_not_blamed():
    log = SURVIVED + 'INFO:     127.0.0.1:1 - "POST /v1/completions HTTP/1.1" 200 OK\n' * 100
    assert crash_logs.explained("was killed by signal 9", log, VLLM).splitlines()[0] == "was killed by signal 9:"


def test_the_lines_of_two_workers_are_told_apart():
    texts = ["WorkerProc failed to start.", "Traceback (most recent call last):", '  File "a.py", line 1']
    lines = [(rank, text) for text in texts for rank in (0, 1)]
    lines += [(1, "ConnectionResetError: its peer is gone"), (0, "KeyError: 'lm_head.weight'")]
    log = "\n".join(f"(Worker_TP{rank} pid={rank}) ERROR 01-04 16:53:42 [a.py:1] {text}" for rank, text in lines)
    assert crash_logs.root_cause(log, VLLM) == "KeyError: 'lm_head.weight'"
