"""The records of one attempt at a point, as they come in, and the point that they make."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import fmean

from labctl.core.records import Record
from labctl.core.results import Load, Point
from labctl.core.timestamps import now
from labctl.measure.loadgen.worker import WorkerReport
from labctl.measure.point_telemetry import add_telemetry
from labctl.metrics import point_summary, stopping, telemetry, validity
from labctl.metrics.columns import RecordColumns
from labctl.serving.server import Server
from labctl.spec.load import WorkloadOptions
from labctl.workload.conversations import Workload

# A worker that uses this share of a core, over this many reports, has nothing to spare for a burst.
_BUSY_SHARE = 0.85
_BUSY_REPORTS = 15
# The share of the input that may come from the cache, beyond what the prompts were meant to share.
_UNEXPECTED_HITS = 0.1


@dataclass
class Measurement:
    point: Point
    columns: RecordColumns
    samples: list[telemetry.TelemetrySample]
    # What cut the point short. The caller stores the point, and then raises this.
    error: BaseException | None = None


@dataclass
class PointAttempt:
    load: Load
    # How many processes send the load: none, if an external tool sends it.
    workers: int
    # Whether the point was meant to run until its figures are steady, and the rule that decides that.
    until_steady: bool = False
    stopping_rule: stopping.StoppingRule | None = None
    started: str = field(default_factory=now)
    records: list[Record] = field(default_factory=list)
    failed: int = 0
    problems: list[str] = field(default_factory=list)
    error: BaseException | None = None
    # Whether it was abandoned because a worker could not keep up.
    overloaded: bool = False
    _latest_success_s: float = 0.0
    _in_flight: dict[int, int] = field(default_factory=dict)
    _cpu_shares: dict[int, deque[float]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=_BUSY_REPORTS))
    )

    @property
    def in_flight(self) -> int:
        return sum(self._in_flight.values())

    def add(self, report: WorkerReport) -> None:
        for finished in report.finished:
            self.records.append(record := finished.record)
            if record.cause:
                self.failed += 1
            else:
                self._latest_success_s = max(self._latest_success_s, record.end_s)
        self._in_flight[report.worker] = report.in_flight
        self._cpu_shares[report.worker].append(report.cpu_share)

    def worker_is_busy(self, worker: int) -> bool:
        shares = self._cpu_shares[worker]
        return len(shares) == _BUSY_REPORTS and fmean(shares) > _BUSY_SHARE

    def has_only_failed_for(self, seconds: float) -> bool:
        if not self.records or self.records[-1].start_s - self._latest_success_s < seconds:
            return False
        return sum(record.cause is not None for record in self.records[-3:]) == 3

    def is_long_enough(self, elapsed_s: float) -> bool:
        rule = self.stopping_rule
        return bool(
            rule and rule.is_due(elapsed_s) and rule.should_stop(RecordColumns(self.records), elapsed_s, self.in_flight)
        )

    def judge(
        self,
        spec: WorkloadOptions,
        workload: Workload,
        server: Server,
        price_per_hour: float | None,
        samples: list[telemetry.TelemetrySample],
    ) -> Measurement:
        """Computes the point's figures, and decides whether they are valid."""
        columns = RecordColumns(self.records)
        point = point_summary.summarise(columns, self.load, spec.slo, spec.percentile, price_per_hour)
        point.workers, point.started, point.cut_short = self.workers or None, self.started, bool(self.error)
        samples, problems, warnings = add_telemetry(point, columns, server, samples)
        if self.error:
            problems.insert(0, "cut short: the requests that were in flight are missing")
        steady = (self.stopping_rule and self.stopping_rule.found_steady) or stopping.is_steady(point, columns)
        if self.until_steady and point.ok and not (self.error or point.saturated or steady):
            warnings.append("the figures were not yet steady; a longer --duration narrows their intervals")
        shared = (workload.template_tokens + workload.prefix_tokens + workload.query_tokens) / workload.input_tokens
        unique = not (workload.prompts or workload.trace or workload.turns > 1)
        if unique and (point.cache_hit_rate or 0) > shared + _UNEXPECTED_HITS:
            warnings.append(
                f"{point.cache_hit_rate:.0%} of the input came from the prefix cache, though these prompts share "
                f"only {shared:.0%}: the server has seen this --seed before, or has other clients"
            )
        if point.acceptance_rate is not None and not (spec.prompts or workload.natural_text):
            distorted = "the server uses speculative decoding, whose gain on random words is not that on real text"
            if spec.text:
                warnings.append(distorted)
            else:
                problems.append(f"{distorted}; pass --text natural or your own --prompts")
        validity.judge(point, columns, [*server.problems, *self.problems, *problems], warnings)
        return Measurement(point, columns, samples, self.error)
