"""One point of another tool's results, in labctl's terms."""

from dataclasses import dataclass, field
from typing import Any

from labctl.adapters.loadgen.exchange import Finished
from labctl.core.results import Load, Point


@dataclass
class Found:
    tool: str
    model: str
    load: Load
    # In Unix seconds.
    started_s: float
    # On any one clock.
    requests: list[Finished] = field(default_factory=list)
    # In place of the requests, if the tool kept only its own figures.
    summary: Point | None = None
    # Those of a spec's fields that the tool's settings tell.
    spec: dict[str, Any] = field(default_factory=dict)
    tokenizer: str | None = None
    problems: list[str] = field(default_factory=list)
