"""What a study needs of a site."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from labctl.serving.endpoint import Endpoint
from labctl.serving.telemetry_sampler import Source
from labctl.spec.search_space import Dimension
from labctl.workload.tokenizer import Tokenizer


@dataclass
class Server:
    """A model that is ready for requests, and what is known of it."""

    endpoint: Endpoint
    engine: str | None = None
    context_tokens: int | None = None
    gpu_count: int = 1
    # Whether it was running already (--url). Then all that stands in front of the engine is part of what is measured.
    external: bool = False
    telemetry: Sequence[Source] = ()
    # The metrics that each point should have, each with a function that says why a point has none.
    # An entry is removed once that has been said.
    expected_telemetry: dict[str, Callable[[], str]] = field(default_factory=dict)
    # How old a reading of the GPUs may be when it is taken.
    gpu_readings_lag_s: float = 0
    settings: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    output_check_failed: bool = False
    # Why no figure of it can be trusted.
    doubts: list[str] = field(default_factory=list)
    # Raises LabError if the engine has died.
    check: Callable[[], None] = lambda: None
    # The same, after requests have failed, for a site where the news of a death comes late.
    confirm: Callable[[], None] = lambda: None
    # For how long it has had requests in flight. Whoever sends them sets this, for the site's account of GPU time.
    under_load_s: Callable[[], float] = lambda: 0


class Site(Protocol):
    """One model at one place. Making one checks the model, and starts nothing."""

    model: str
    revision: str | None
    # It changes when the model's files do.
    fingerprint: str
    on_cpu: bool
    # The most tokens that a request and its answer may have, where that is known before the start.
    context_tokens: int | None
    tokenizer: Tokenizer | None

    def gpus_for(self, settings: Mapping[str, Any]) -> int:
        """Raises InputError if the engine has no such settings."""

    def serving(
        self, request_tokens: int, logs: Path, settings: Mapping[str, Any], /
    ) -> AbstractContextManager[Server]:
        """A server with room for `request_tokens` in each request, stopped on exit if it was started."""
        ...


class TunableSite(Site, Protocol):
    """One that starts its engine itself, with `settings` over the spec's."""

    @property
    def spendable(self) -> float:
        """Of the spec's budget: what this model's engines may cost while they run."""

    def usual_space(self) -> dict[str, Dimension]: ...

    def obstacle(self, request_tokens: int, settings: Mapping[str, Any], /) -> str | None:
        """Why the engine surely cannot start with these settings. It starts nothing."""

    def helm_values(self, settings: dict[str, Any]) -> str | None:
        """None for an engine that has no chart."""
