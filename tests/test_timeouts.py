"""A test whose labctl command hangs must still end at its timeout."""

import subprocess
import sys
from pathlib import Path

import pytest

# Each command waits for ever to read its spec from a named pipe.
HANGING_TESTS = """
import os
from concurrent.futures import ThreadPoolExecutor

import pytest


def hang(labctl):
    os.mkfifo(labctl.folder / "spec.yaml")
    labctl("bench -f spec.yaml")


@pytest.mark.timeout(60)
def test_that_starts_the_fork_server(labctl):
    labctl("--help")


@pytest.mark.wall_clock
def test_that_is_retried(labctl):
    hang(labctl)


def test_that_waits_for_a_thread(labctl):
    with ThreadPoolExecutor() as pool:
        pool.submit(hang, labctl).result()
"""


@pytest.mark.slow
def test_a_command_that_hangs_ends_with_its_test(tmp_path):
    (tests := tmp_path / "test_hanging.py").write_text(HANGING_TESTS)
    options = ["-c", "pyproject.toml", "-p", "tests.conftest", "--timeout", "2"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, tests],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert "2 failed, 1 passed, 2 rerun" in result.stdout
    assert "Timeout (>2.0s)" in result.stdout
