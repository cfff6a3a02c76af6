"""Connects a command to the cluster of its lab."""

from pathlib import Path
from typing import TYPE_CHECKING

from labctl.cli.terminal import print_stderr

if TYPE_CHECKING:
    from labctl.lab.cluster import Cluster


def connect(lab_file: Path) -> "Cluster":
    from labctl.lab.cluster import Cluster
    from labctl.lab.lab_file import read_lab

    return Cluster.of(read_lab(lab_file), lab_file, print_stderr)
