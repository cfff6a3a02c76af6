"""The account of a benchmark's GPU time, from which come its cost so far and each run's `gpu_seconds`.

Each start of an engine has one `Hold`, which its step keeps up to date while it runs, so a pod that is killed has left
its time behind. A hold is a file on the share. If the share is full, it is an annotation of the workflow instead.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence

import msgspec

from labctl.cluster import shared_state
from labctl.cluster.shared_state import Hold
from labctl.core.errors import LabError
from labctl.kube.client import ApiError, Kube, annotations_of

_ANNOTATION = "hold.labctl.dev/"
# Each change of a workflow makes work for Argo's controller.
_ANNOTATE_EVERY_S = 5
# How often the budget's check reads the holds of other steps. A step's own are always up to date.
_READ_EVERY_S = 2


class Meter:
    """The holds of one benchmark, by release. No failure of the share or of the API server stops it."""

    def __init__(self, kube: Kube, benchmark: str, clock: Callable[[], float] = time.time) -> None:
        self._kube, self._benchmark, self._clock = kube, benchmark, clock
        self._folder = shared_state.folder_of(benchmark)
        self._holds: dict[str, Hold] = {}
        self._annotated_s = self._read_s = -math.inf
        self._lock = threading.RLock()

    def holds(self) -> list[Hold]:
        """The latest that is known of each."""
        found: list[tuple[str, Hold]] = []
        with contextlib.suppress(OSError):
            for path in self._folder.glob("[!.]*.hold"):
                if not (path.stem in self._holds and self._holds[path.stem].released):
                    with contextlib.suppress(OSError, ValueError):  # It is read again next time.
                        found.append((path.stem, shared_state.read(path, Hold)))
        with contextlib.suppress(ApiError):
            workflow = self._kube.get("Workflow", self._benchmark)
            for name, text in annotations_of(workflow).items() if workflow else ():
                if name.startswith(_ANNOTATION):
                    found.append((name.removeprefix(_ANNOTATION), msgspec.json.decode(text, type=Hold)))
        with self._lock:
            for release, hold in found:
                if release not in self._holds or hold.until_s > self._holds[release].until_s:
                    self._holds[release] = hold
            return list(self._holds.values())

    def begin(self, release: str, hold: Hold) -> None:
        with self._lock:
            self._holds[release] = hold
            self._store(release, urgent=True)

    def extend(self, release: str, **changes: float | bool) -> None:
        """Records that the release has held its GPUs until now, unless they were released before."""
        with self._lock:
            if (hold := self._holds.get(release)) and not hold.released:
                self._holds[release] = hold = msgspec.structs.replace(hold, until_s=self._clock(), **changes)
                self._store(release, urgent=hold.released)

    def close(self, release: str) -> None:
        """For an engine that a lost pod left behind, and that has just been removed."""
        self.holds()
        self.extend(release, released=True)

    def check_budget(self, budget: float, scale_down_s: float, planned: Sequence[Hold] = ()) -> None:
        """Raises once the benchmark's nodes, with their scale-down still to come, have used up the budget."""
        if planned or self._clock() - self._read_s >= _READ_EVERY_S:
            self._read_s = self._clock()
            self.holds()
        with self._lock:
            spent = shared_state.cost([*self._holds.values(), *planned], scale_down_s)
        if spent >= budget:
            raise LabError(f"the budget of {budget:g} is used up: the nodes come to {spent:.2f} with their scale-down")

    def gpu_seconds(self, run_key: str) -> dict[str, float]:
        """Of all the engines of one run. Empty if none was started."""
        holds = [hold for hold in self.holds() if hold.run_key == run_key]
        held_s = math.fsum(hold.until_s - hold.since_s for hold in holds)
        starting_s = math.fsum((hold.ready_s or hold.until_s) - hold.since_s for hold in holds)
        under_load_s = math.fsum(hold.under_load_s for hold in holds)
        spent = {"starting": starting_s, "under_load": under_load_s, "idle": max(0, held_s - starting_s - under_load_s)}
        return {name: round(seconds, 1) for name, seconds in spent.items()} if holds else {}

    def _store(self, release: str, urgent: bool) -> None:
        try:
            shared_state.write(self._folder / f"{release}.hold", self._holds[release])
        except OSError:
            if urgent or self._clock() - self._annotated_s >= _ANNOTATE_EVERY_S:
                self._annotated_s = self._clock()
                annotations = {_ANNOTATION + release: msgspec.json.encode(self._holds[release]).decode()}
                with contextlib.suppress(ApiError):  # This step still counts it, from its memory.
                    self._kube.patch("Workflow", self._benchmark, {"metadata": {"annotations": annotations}})
