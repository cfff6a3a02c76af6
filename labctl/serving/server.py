"""A server that is ready for requests, and the interface of the sites that provide one."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from labctl.serving.endpoint import Endpoint
from labctl.serving.telemetry_sampler import TelemetrySource
from labctl.spec.search_space import Dimension
from labctl.workload.tokenizer import Tokenizer


@dataclass
class Server:
    """A model that is ready for requests, and what is known about it."""

    endpoint: Endpoint
    # The engine's key in `labctl.engines.ENGINES`, if it is known.
    engine: str | None = None
    context_tokens: int | None = None
    gpu_count: int = 1
    # Whether it was already running (--url). Then everything in front of the engine is part of what is measured.
    external: bool = False
    telemetry: list[TelemetrySource] = field(default_factory=list)
    # The metrics that each point should have, each with a function that finds out why a point lacks it.
    # An entry is removed once its reason has been reported.
    expected_telemetry: dict[str, Callable[[], str]] = field(default_factory=dict)
    # How old a reading of the GPUs may be when it is taken.
    gpu_readings_lag_s: float = 0
    settings: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    output_check_failed: bool = False
    # Reasons why no measurement of this server is valid.
    problems: list[str] = field(default_factory=list)
    # For how long it has had requests in flight. The sender adds to this, and the site counts it as GPU time.
    under_load_s: float = 0

    def check(self) -> None:
        """Raises LabError if the engine is known to have died. It returns at once."""

    def confirm_alive(self) -> None:
        """Call this after requests have failed. It waits if the site learns late that an engine has died."""


class Site(Protocol):
    """One model in one place. Creating a site checks the model, and starts nothing."""

    model: str
    revision: str | None
    # It changes when the model's files do.
    fingerprint: str
    on_cpu: bool
    # The most tokens that a request and its answer may have together, if that is known before the start.
    context_tokens: int | None
    tokenizer: Tokenizer | None

    def gpus_for(self, settings: Mapping[str, Any], /) -> int:
        """The GPUs of one replica. Raises InputError if the engine does not have these settings."""

    def serving(
        self, request_tokens: int, logs: Path, settings: Mapping[str, Any], /
    ) -> AbstractContextManager[Server]:
        """A server with room for `request_tokens` in each request. If the site started it, it stops it on exit."""
        ...


class TunableSite(Site, Protocol):
    """A site that starts its engine itself. The `settings` of its methods override the spec's."""

    # The settings of its engine whose effect the simulator predicts.
    simulated_settings: tuple[str, ...]

    @property
    def engine_budget(self) -> float:
        """The part of --budget that this model's engines may cost while they run."""

    def default_space(self) -> dict[str, Dimension]:
        """What `tune` tries without --space. It leaves out what --set has decided."""

    def sized_settings(self, request_tokens: int, settings: Mapping[str, Any], /) -> dict[str, Any]:
        """All the settings that the engine would start with."""

    def cache_tokens(self, request_tokens: int, settings: Mapping[str, Any], /) -> float | None:
        """An estimate of the KV cache's size. None if the GPU's memory or the model's shape is not known."""

    def why_cannot_start(self, request_tokens: int, settings: Mapping[str, Any], /) -> str | None:
        """A reason only if the engine is certain to fail with these settings. It starts nothing."""

    def deployment_files(self, settings: dict[str, Any]) -> dict[str, str]:
        """The files with which users deploy these settings themselves, by their names."""
