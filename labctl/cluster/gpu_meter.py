"""Counts a benchmark's GPU time, which gives its cost so far and each run's `gpu_seconds`.

Each start of an engine has one `Reservation`. Its step updates that while it runs, so the time is still known if the
pod is killed. A reservation is a file on the share or, if the share is full, an annotation of the workflow.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence

import msgspec

from labctl.cluster import shared_state
from labctl.cluster.shared_state import Reservation
from labctl.core.errors import LabError
from labctl.kube.client import ApiError, Kube, annotations_of

_ANNOTATION = "hold.labctl.dev/"
# Each change of a workflow makes work for Argo's controller.
_ANNOTATE_EVERY_S = 5
# How often the budget's check reads the reservations of other steps. A step's own are always up to date.
_READ_EVERY_S = 2


class GpuMeter:
    """The reservations of one benchmark, by release. No failure of the share or of the API server stops it."""

    def __init__(self, kube: Kube, benchmark: str, clock: Callable[[], float] = time.time) -> None:
        self._kube, self._benchmark, self._clock = kube, benchmark, clock
        self._folder = shared_state.folder_of(benchmark)
        self._reservations: dict[str, Reservation] = {}
        self._annotated_s = self._read_s = -math.inf
        self._lock = threading.RLock()

    def reservations(self) -> list[Reservation]:
        """The latest known state of each reservation."""
        stored: list[tuple[str, Reservation]] = []
        with contextlib.suppress(OSError):
            for path in self._folder.glob("[!.]*.hold"):
                if not (path.stem in self._reservations and self._reservations[path.stem].released):
                    with contextlib.suppress(OSError, ValueError):  # It is read again next time.
                        stored.append((path.stem, shared_state.read(path, Reservation)))
        with contextlib.suppress(ApiError):
            workflow = self._kube.get("Workflow", self._benchmark)
            for name, text in annotations_of(workflow).items() if workflow else ():
                if name.startswith(_ANNOTATION):
                    stored.append((name.removeprefix(_ANNOTATION), msgspec.json.decode(text, type=Reservation)))
        with self._lock:
            for release, reservation in stored:
                if release not in self._reservations or reservation.until_s > self._reservations[release].until_s:
                    self._reservations[release] = reservation
            return list(self._reservations.values())

    def begin(self, release: str, reservation: Reservation) -> None:
        with self._lock:
            self._reservations[release] = reservation
            self._store(release, urgent=True)

    def extend(self, release: str, **changes: float | bool) -> None:
        """Records that the release has held its GPUs until now, unless they were released before."""
        with self._lock:
            if (reservation := self._reservations.get(release)) and not reservation.released:
                self._reservations[release] = reservation = msgspec.structs.replace(
                    reservation, until_s=self._clock(), **changes
                )
                self._store(release, urgent=reservation.released)

    def close(self, release: str) -> None:
        """Ends the reservation of an engine that a lost pod left behind, and that has just been removed."""
        self.reservations()
        self.extend(release, released=True)

    def check_budget(self, budget: float, scale_down_s: float, planned: Sequence[Reservation] = ()) -> None:
        """Raises once the benchmark's nodes, with their scale-down still to come, have used up the budget."""
        if planned or self._clock() - self._read_s >= _READ_EVERY_S:
            self._read_s = self._clock()
            self.reservations()
        with self._lock:
            spent = shared_state.cost([*self._reservations.values(), *planned], scale_down_s)
        if spent >= budget:
            raise LabError(
                f"the budget of {budget:g} is used up: the nodes cost {spent:.2f}, including their scale-down. "
                "Raise --budget to measure more"
            )

    def gpu_seconds(self, run_key: str) -> dict[str, float]:
        """The total over all the engines of one run. Empty if none was started."""
        reservations = [each for each in self.reservations() if each.run_key == run_key]
        held_s = math.fsum(each.until_s - each.since_s for each in reservations)
        starting_s = math.fsum((each.ready_s or each.until_s) - each.since_s for each in reservations)
        under_load_s = math.fsum(each.under_load_s for each in reservations)
        spent = {"starting": starting_s, "under_load": under_load_s, "idle": max(0, held_s - starting_s - under_load_s)}
        return {name: round(seconds, 1) for name, seconds in spent.items()} if reservations else {}

    def _store(self, release: str, urgent: bool) -> None:
        try:
            shared_state.write(self._folder / f"{release}.hold", self._reservations[release])
        except OSError:
            if urgent or self._clock() - self._annotated_s >= _ANNOTATE_EVERY_S:
                self._annotated_s = self._clock()
                annotations = {_ANNOTATION + release: msgspec.json.encode(self._reservations[release]).decode()}
                with contextlib.suppress(ApiError):  # This step still counts it, from its memory.
                    self._kube.patch("Workflow", self._benchmark, {"metadata": {"annotations": annotations}})
