import csv

import pytest


@pytest.fixture
def batch(labctl, echo):
    """Runs `content` as a file through the echoing server."""

    def run(content, options="--model m", name="in.csv", status=0):
        if content is not None:
            (labctl.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        output = "" if "--output" in options else "--output out.csv"
        return labctl(f"batch {name} --url {echo.url} {options} {output}", status=status)

    return run


def table(path, **dialect):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **dialect))
