"""The state that a benchmark's steps share: small files on the share, each with one writer."""

import math
import time
from collections import defaultdict
from pathlib import Path
from typing import TypeVar

import msgspec

from labctl.core.results import Run
from labctl.files import atomic
from labctl.kube.share import INTERNAL_FOLDER, MOUNT
from labctl.lab.config import Lab
from labctl.spec.target import EngineOptions
from labctl.store.run_folders import read_run

T = TypeVar("T")


class Reservation(msgspec.Struct):
    """The GPU nodes of one start of an engine, from when it asked for them. Times are Unix seconds."""

    gpu: str
    price_per_hour: float
    # How many such reservations the lab's GPUs of this kind allow at once.
    side_by_side: int
    since_s: float
    until_s: float
    # The key of the branch whose run this counts for.
    run_key: str = ""
    ready_s: float | None = None
    under_load_s: float = 0
    # False while the engine runs, and after the pod that measured it was lost.
    released: bool = False


def folder_of(benchmark: str) -> Path:
    return Path(INTERNAL_FOLDER, "benchmarks", benchmark)


def runs_of(benchmark: str) -> list[Run]:
    return [run_at(path) for path in sorted(folder_of(benchmark).glob("[!.]*.run"))]


def run_at(pointer: Path) -> Run:
    return read_run(Path(MOUNT) / read(pointer, str))


def point_to(pointer: Path, folder: Path) -> None:
    write(pointer, str(folder.relative_to(MOUNT)))


def write(path: Path, value: object) -> None:
    atomic.write(path, msgspec.json.encode(value) + b"\n")


def read(path: Path, kind: type[T]) -> T:
    return msgspec.json.decode(path.read_bytes(), type=kind)


def cost(reservations: list[Reservation], scale_down_s: float) -> float:
    """What the nodes will have cost if all are released now. Each is billed until the autoscaler removes it."""
    by_gpu = defaultdict(list)
    for each in reservations:
        by_gpu[each.gpu].append(each)
    total = 0.0
    for kind in by_gpu.values():
        seconds = math.fsum(each.until_s - each.since_s for each in kind)
        total += (seconds + min(len(kind), kind[0].side_by_side) * scale_down_s) * kind[0].price_per_hour / 3600
    return total


def reservation_from_now(lab: Lab, spec: EngineOptions, count: int, run_key: str) -> Reservation:
    """For `count` GPUs. On a node that exists only for the lab, all GPUs are paid for, used or not."""
    gpu, now_s = lab.gpus[spec.site], time.time()
    paid = math.ceil(count / gpu.per_node) * gpu.per_node if lab.scale_down_s else count
    return Reservation(spec.site, spec.price.get(spec.site, 0) * paid, gpu.max_count // count, now_s, now_s, run_key)
