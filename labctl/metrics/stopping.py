"""Decides how long a point runs when the user gives no duration or number of requests."""

import numpy as np

from labctl.core.results import Interval, Point
from labctl.metrics import point_summary, stability
from labctl.metrics.columns import RecordColumns, known
from labctl.spec.value_types import DEFAULT_MAX_DURATION_S
from labctl.workload.schedule import Schedule

# A shorter point would miss what a server does now and then, such as a pause for garbage collection.
SHORTEST_S = 60.0
# Without --max-duration, a point may run for this many times the duration of its requests, up to LONGEST_S.
_REQUEST_DURATIONS = 5
LONGEST_S = 1800.0
# Checks start this early, so that a point on an overloaded server can stop before its queue takes long to drain.
FIRST_LOOK_S = 10.0
# Fewer requests than this can pile up by chance.
_MIN_BACKLOG = 20
# A point whose length is fixed beforehand aims at this many requests, and expects them to be this much slower than
# in the warm-up.
_PLANNED_REQUESTS, _SLOWDOWN = 200, 1.5
# Figures are steady when each mean is known to within this share, or this many milliseconds.
_STEADY_WITHIN, _STEADY_WITHIN_MS = 0.05, 1.0


def time_limit_s(request_s: float, max_duration_s: float | None) -> float:
    return max_duration_s or min(max(DEFAULT_MAX_DURATION_S, _REQUEST_DURATIONS * request_s), LONGEST_S)


def planned_length_s(per_s: float, warm_up_request_s: float, max_duration_s: float | None) -> float:
    """Chooses the duration in advance, for a load tool that cannot be stopped when the figures are steady."""
    request_s = _SLOWDOWN * warm_up_request_s
    wanted_s = max(SHORTEST_S, _PLANNED_REQUESTS / per_s, _REQUEST_DURATIONS * request_s)
    return min(wanted_s, time_limit_s(request_s, max_duration_s))


class StoppingRule:
    """Checks the finished requests at growing intervals, and decides when to stop sending."""

    def __init__(self, schedule: Schedule, max_duration_s: float | None) -> None:
        self._schedule, self._load, self._max_duration_s = schedule, schedule.load, max_duration_s
        self.limit_s = schedule.duration_s or time_limit_s(0, max_duration_s)
        self._next_check_s = FIRST_LOOK_S
        self.found_steady = False

    def is_due(self, elapsed_s: float) -> bool:
        return elapsed_s >= (self._next_check_s if self._schedule.duration_s else min(self._next_check_s, self.limit_s))

    def should_stop(self, columns: RecordColumns, elapsed_s: float, in_flight: int) -> bool:
        self._next_check_s = 1.2 * elapsed_s if elapsed_s >= SHORTEST_S else min(1.2 * elapsed_s, SHORTEST_S)
        if not len(columns):  # The requests take longer than the point has run so far.
            return self._is_time_up(elapsed_s, request_s=elapsed_s)
        point = point_summary.summarise(columns, self._load)
        if not point.ok:
            return True
        e2e_s = known(columns.e2e_s)
        # In a growing queue, only the first requests show how long one takes.
        request_s = float(np.quantile(e2e_s[: max(4, len(e2e_s) // 10)] if point.saturated else e2e_s, 0.9))
        backlog_s = in_flight / self._load.rate if self._load.rate and in_flight >= _MIN_BACKLOG else 0
        if point.saturated and backlog_s > max(5, 3 * request_s):
            return True
        self.found_steady = not self._schedule.duration_s and elapsed_s >= SHORTEST_S and is_steady(point, columns)
        return self.found_steady or self._is_time_up(elapsed_s, request_s)

    def _is_time_up(self, elapsed_s: float, request_s: float) -> bool:
        schedule = self._schedule
        if schedule.duration_s:  # A schedule whose length was planned ends by itself.
            return False
        turns = schedule.workload.mean_turns  # The steady window is made of whole conversations.
        self.limit_s = time_limit_s(request_s * turns + schedule.think_s * (turns - 1), self._max_duration_s)
        return elapsed_s >= self.limit_s


def is_steady(point: Point, columns: RecordColumns) -> bool:
    """Whether a longer run would change little: p95 has enough samples, the means are precise, and nothing drifts."""
    if not point.window or not point.window.steady or point.e2e_ms.mean is None:
        return False
    if (point.window.end_s - point.window.start_s) * 1000 < 3 * point.e2e_ms.mean:
        return False
    if {"ttft_ms.p95", "e2e_ms.p95"} & set(point.unsupported):
        return False
    means = {"ttft_ms": point.ttft_ms.mean, "tpot_ms": point.tpot_ms.mean, "e2e_ms": point.e2e_ms.mean}
    return not stability.drift(point, columns) and all(
        _half_width(point.intervals[f"{name}.mean"]) <= max(_STEADY_WITHIN * mean, _STEADY_WITHIN_MS)
        for name, mean in means.items()
        if mean is not None
    )


def _half_width(interval: Interval) -> float:
    low, high = interval
    return np.inf if low is None or high is None else (high - low) / 2
