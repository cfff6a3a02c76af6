"""What a run reports. These classes are its manifest and its JSON; docs/results.md explains each field.

Stored manifests must keep opening: a field may be added, with a default, but never renamed or removed.
"""

from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct, field

from labctl.core.engine_model import Calibration, FitCheck

FORMAT_VERSION = 1

# A 95% confidence interval. An end that the sample cannot bound is None.
Interval = tuple[float | None, float | None]


class Load(Struct, frozen=True, omit_defaults=True):
    """One point's load: a rate, a concurrency, or a trace at a speed."""

    rate: float | None = None
    concurrency: int | None = None
    trace: str | None = None
    speed: float | None = None

    @property
    def value(self) -> float:
        return self.rate or self.concurrency or self.speed or 0

    @property
    def kind(self) -> str:
        return "rate" if self.rate else "concurrency" if self.concurrency else "speed"

    def __str__(self) -> str:
        return f"{self.kind} {self.value:g}"


class Summary(Struct):
    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None


class Failures(Struct):
    """The requests that failed for one cause, with the first one's message."""

    count: int
    message: str


class ThroughputWindow(Struct):
    """The span over which throughput is counted, in seconds from the point's start."""

    start_s: float
    end_s: float
    steady: bool


class Point(Struct, kw_only=True):
    load: Load
    ok: int
    failed: int
    valid: bool = True
    problems: list[str] = []
    warnings: list[str] = []
    saturated: bool
    # Whether Ctrl-C or the loss of the engine ended it early.
    cut_short: bool = False
    ttft_ms: Summary
    # Time to the first answer token, which follows any reasoning.
    ttfat_ms: Summary = field(default_factory=Summary)
    tpot_ms: Summary
    itl_ms: Summary
    e2e_ms: Summary
    input_tokens: Summary
    output_tokens: Summary
    # For conversations: the mean input length of each turn, including its history.
    input_tokens_by_turn: list[float] = []
    requests_per_s: float | None = None
    output_tokens_per_s: float | None = None
    # For requests that generate nothing, such as those for embeddings.
    texts_per_request: int | None = None
    texts_per_s: float | None = None
    input_tokens_per_s: float | None = None
    offered_per_s: float | None = None
    slo_attainment: float | None = None
    slo_met: bool | None = None
    goodput_per_s: float | None = None
    cost_per_mtok: float | None = None
    intervals: dict[str, Interval] = {}
    unsupported: list[str] = []
    failures: dict[str, Failures] = {}
    window: ThroughputWindow | None = None
    tokens_from: str | None = None
    cache_hit_rate: float | None = None
    # The part of each request's input tokens that --images adds.
    image_tokens: int | None = None
    # For requests with tools or a JSON schema: how many answers had each outcome, such as "valid".
    answer_outcomes: dict[str, int] = {}
    # With speculative decoding: the share of the proposed tokens that were accepted.
    acceptance_rate: float | None = None
    repeated_prompts: int = 0
    client_lag_ms: Summary
    # The tool that sent the load, if it was not the run's tool.
    tool: str | None = None
    workers: int | None = None
    started: str | None = None
    telemetry: dict[str, float] = {}
    # For an imported point: a digest of its file.
    source: str | None = None

    @property
    def steady(self) -> bool:
        """Whether its throughput can be trusted. Version 0.2 stored one even for a point with no steady window."""
        return not self.window or self.window.steady

    @property
    def reasons(self) -> bool:
        """Whether the model reasoned before it answered, so that TTFAT differs from TTFT."""
        return self.ttfat_ms.mean not in (None, self.ttft_ms.mean)

    def figure(self, name: str) -> float | None:
        """Returns a figure by its name, such as `ttft_ms.p95`."""
        value: float | None = attrgetter(name)(self)
        return value


class Capacity(Struct, kw_only=True):
    """The highest Poisson rate whose attainment reaches the percentile."""

    per_s: float | None
    interval: Interval
    # What limits the capacity: ttft, tpot, e2e, saturation or failures.
    binding: str | None
    # Why the search ended.
    ended: str
    seconds: float
    requests: int = 0
    problems: list[str] = []
    # In a tuning: all the settings that the engine ran with.
    engine_settings: dict[str, Any] = {}
    # In a tuning: whether the search stopped early, because it could not beat the best trial.
    pruned: bool = False
    # "probes": estimated from measured loads around it.
    # "verified": simulated, with a model that agreed with a measurement at `verified_per_s`.
    basis: Literal["probes", "verified"] = "probes"
    verified_per_s: float | None = None
    verification: FitCheck | None = None
    # Pairs of a rate and the share of requests within the SLO, from that model.
    simulated_attainment: list[tuple[float, float]] = []
    # What the reader must know to trust it, such as that the server slowed down.
    notes: list[str] = []


class Trial(Struct, kw_only=True):
    number: int = 0
    # The settings that differ from the defaults.
    settings: dict[str, Any]
    gpus: int = 1
    outcome: Literal["measured", "pruned", "crashed", "invalid", "skipped"] = "measured"
    capacity: Capacity | None = None
    score: float = 0
    seconds: float = 0
    message: str = ""
    # If the simulator proposed these settings: the capacity that it predicted. It has no part in the score.
    predicted_per_s: float | None = None
    calibration: Calibration | None = None
    # Which of the --parallel workers ran it.
    worker: int = 0

    @property
    def usable_calibration(self) -> Calibration | None:
        is_valid = self.outcome in ("measured", "pruned")
        return self.calibration if is_valid and self.calibration and not self.calibration.problem else None


class Tuning(Struct, kw_only=True):
    trials: list[Trial]
    default_settings: dict[str, Any] = {}
    importance: dict[str, float] = {}
    # The best trial and the defaults, measured again.
    winner_settings: dict[str, Any] = {}
    winner: Capacity | None = None
    defaults: Capacity | None = None
    gain: float | None = None
    gain_interval: Interval = (None, None)
    # Whether the gain is statistically significant.
    improved: bool = False
    # The winner's settings, unless the defaults did as well when measured again.
    best_settings: dict[str, Any] = {}
    # Why no settings can be recommended, not even the defaults.
    problem: str | None = None
    # How many different settings were simulated, and the engine's starts for trials and final measurements.
    simulated: int = 0
    engine_starts: int | None = None


class GpuEstimate(Struct, kw_only=True):
    """One kind of GPU under one load. Every figure is a prediction."""

    gpu: str
    # Where the step time comes from. For "calibrated": the run, and the errors on requests that the fit did not see.
    basis: Literal["catalog", "calibrated"] = "catalog"
    run: str | None = None
    check: FitCheck | None = None
    fits: bool
    # Why it does not fit, or why a figure is missing.
    reason: str | None = None
    cache_gib: float | None = None
    max_concurrency: int | None = 0
    # Of one replica under the SLO, as in `Capacity`.
    capacity_per_s: float | None = None
    capacity_interval: Interval = (None, None)
    binding: str | None = None
    # The load is one of these three.
    concurrency: int | None = None
    rate: float | None = None
    speed: float | None = None
    replicas: int | None = None
    replicas_interval: tuple[int | None, int | None] = (None, None)
    gpus: int | None = None
    cost_per_month: float | None = None
    # Whether the queue would grow without end. There are then no latencies.
    overloaded: bool = False
    # The medians, and the estimate's `percentile`.
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None
    ttft_tail_ms: float | None = None
    tpot_tail_ms: float | None = None
    e2e_tail_ms: float | None = None
    requests_per_s: float | None = None
    output_tokens_per_s: float | None = None
    slo_attainment: float | None = None
    # None if the interval allows both.
    slo_met: bool | None = None
    # The share by which the model's times may be wrong, and the intervals that this gives, by the figures' names.
    step_error: float | None = None
    intervals: dict[str, Interval] = {}
    # How this load, and the load at the capacity, lie beyond the one that was measured.
    extrapolations: list[str] = []
    capacity_extrapolations: list[str] = []
    # What the prediction assumes, because the run does not show it.
    notes: list[str] = []


class ModelEstimate(Struct, kw_only=True):
    """One model under one workload. It was simulated, not measured."""

    model: str
    # The means.
    input_tokens: int
    output_tokens: int
    # The other options of the requests, if they differ from their defaults.
    workload: dict[str, Any] = {}
    settings: dict[str, Any]
    slo: dict[str, str] = {}
    percentile: float = 95
    # None if the replicas were left to the SLO.
    replicas: int | None = None
    # From the model's config. An estimate from runs has none.
    parameters: int | None = None
    weights_gib: float | None = None
    request_cache_mib: float | None = None
    options: list[GpuEstimate]
    notes: list[str] = []


class Checkpoint(Struct, kw_only=True):
    path: str
    experiment: str
    step: int
    round: int | None = None
    metrics: dict[str, float] = {}
    # Why it is considered half-written.
    incomplete: str | None = None
    # Why labctl cannot load it or tell whether it is complete.
    unknown_layout: str | None = None
    # For the metric by which the trainer picked its best checkpoint: whether it looked for the lowest or highest value.
    trainer_directions: dict[str, Literal["min", "max"]] = {}


class QualitySample(Struct, kw_only=True):
    """What a run was scored on. Its predictions are in its folder, and are compared with the reference's when shown."""

    # The model, the GPU and the variant of the reference. The variant is empty if it has no name.
    reference: list[str]
    # How the contexts were sent: "token ids", "text" or "chat".
    method: str
    # A digest of the scored tokens.
    fingerprint: str
    tokens: int
    texts: int
    texts_without_answer: int = 0


class Run(Struct, kw_only=True):
    """One study of one model on one GPU."""

    format_version: int = FORMAT_VERSION
    id: str = ""
    path: str = ""
    study: str = "bench"
    model: str
    # The name of the GPU or of the endpoint.
    gpu: str
    # In a matrix: the names of its engine and settings, such as "vllm fp8", and of its lengths, if those were varied.
    variant: str | None = None
    workload: str | None = None
    # What `variant` names: "engine", and engine settings.
    varied: list[str] = []
    engine: str | None
    tool: str
    status: Literal["running", "complete", "failed", "interrupted"] = "running"
    error: str | None = None
    started: str = ""
    finished: str | None = None
    seed: int
    spec: dict[str, Any]
    model_revision: str | None = None
    # Set if the adapter or the model is a training checkpoint.
    checkpoint: Checkpoint | None = None
    engine_settings: dict[str, Any] = {}
    versions: dict[str, str] = {}
    hardware: dict[str, Any] = {}
    price_per_hour: float | None = None
    # On the cluster: the workflow's name, and how the GPUs' time was spent.
    benchmark: str | None = None
    gpu_seconds: dict[str, float] = {}
    # Digests of the prompts file or the trace file. They show whether two runs used the same input.
    inputs: dict[str, str] = {}
    imported_from: str | None = None
    # For the benchmark that checks a sizing: the id of that search.
    confirms: str | None = None
    notes: list[str] = []
    # Whether the model produced nonsense when its output was checked. Such a run is never recommended.
    output_check_failed: bool = False
    # A benchmark's loads, or a search's probes.
    points: list[Point] = []
    capacity: Capacity | None = None
    tuning: Tuning | None = None
    calibration: Calibration | None = None
    quality: QualitySample | None = None

    @property
    def label(self) -> str:
        """The name of its deployment in tables and plots, such as "l4 fp8"."""
        return f"{self.gpu} {self.variant}" if self.variant else self.gpu

    @property
    def place_in_matrix(self) -> str:
        """Its variant and its workload. It is empty if neither was varied."""
        return " ".join(filter(None, (self.variant, self.workload)))

    @property
    def tags(self) -> list[str]:
        return list(self.spec.get("tag", ()))

    @property
    def gpu_count(self) -> int:
        return len(self.hardware.get("gpus", ())) or 1

    @property
    def succeeded(self) -> bool:
        return self.status == "complete" and not self.problems

    @property
    def problems(self) -> list[str]:
        if self.capacity:
            return [f"the capacity is not valid: {each}" for each in self.capacity.problems]
        if self.calibration and not self.tuning:
            return [f"the calibration is not valid: {self.calibration.problem}"] if self.calibration.problem else []
        if self.tuning and self.tuning.problem:
            return [self.tuning.problem]
        if self.tuning and not any(trial.score for trial in self.tuning.trials):
            return ["no settings met the SLO"]
        return [f"{point.load} is not valid: {each}" for point in self.points for each in point.problems]
