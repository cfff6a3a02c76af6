"""Finds out, before a GPU is reserved, whether an engine is certain to fail at its start.

The command, the operator, the fetch step and each trial of a search all ask here, with as much as they know.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from labctl.core.errors import InputError
from labctl.engines import engine_of
from labctl.engines.engine import ModelConfig, Settings
from labctl.lab.config import Lab
from labctl.models.architecture import ModelShape
from labctl.models.memory import MEMORY_SETTINGS, MemoryModel
from labctl.models.model_config import checked_shape
from labctl.spec import search_space
from labctl.spec.target import EngineOptions

# A search space with more combinations than this is assumed to contain one that works.
_MAX_COMBINATIONS = 2000

_Answer = TypeVar("_Answer")


@dataclass(frozen=True)
class StartChecks:
    """The `changes` of its methods are settings that override the spec's."""

    spec: EngineOptions
    lab: Lab
    request_tokens: int
    # The model's config.json, if it has been read.
    config: ModelConfig | None = None
    # The size of its safetensors files, if that is known.
    stored_bytes: int | None = None

    def why_refused(self, changes: Settings) -> str | None:
        """Why the engine refuses these settings, on any GPU."""
        return engine_of(self.spec).why_refused(self.spec, changes, self.request_tokens, self.lab, self.config)

    def why_no_fit(self, changes: Settings, gpu: str) -> str | None:
        """Why the model does not fit on this kind of GPU. A model that cannot be estimated is tried."""
        reason = self._estimate(changes, gpu, lambda each: each.why_it_cannot_serve(self.request_tokens, surely=True))
        return f"it does not fit: {reason}" if reason else None

    def cache_tokens(self, changes: Settings, gpu: str) -> float | None:
        """An estimate of the KV cache's size."""
        tokens = self.request_tokens
        return self._estimate(changes, gpu, lambda each: tokens * each.free_cache_bytes / each.allocated_bytes(tokens))

    def _estimate(self, changes: Settings, gpu: str, question: Callable[[MemoryModel], _Answer]) -> _Answer | None:
        """None if the memory cannot be estimated for this model, this GPU or these settings."""
        engine = engine_of(self.spec)
        settings, config = engine.memory_inputs(engine.parse_settings({**self.spec.set, **changes}), self.config or {})
        if self.config and config and gpu in self.lab.cards:
            with contextlib.suppress(InputError):
                # The files say nothing about a model whose config the settings change.
                shape = self._shape if config == self.config else checked_shape("the model", config, None)
                return question(MemoryModel(shape, self.lab.cards[gpu], settings))
        return None

    @cached_property
    def _shape(self) -> ModelShape:
        return checked_shape("the model", self.config or {}, self.stored_bytes)

    def accepted(self, model: str = "") -> list[dict[str, Any]]:
        """The combinations in the spec's search space that the engine accepts. Raises InputError if there is none."""
        combinations = self._combinations()
        reasons = [self.why_refused(each) for each in combinations]
        if reasons and all(reasons):
            where = "--set and --space leave nothing to try" if self.spec.space else "--set"
            raise InputError(f"{where}{f' for {model}' if model else ''}: {reasons[0]}")
        return [each for each, reason in zip(combinations, reasons, strict=True) if not reason]

    def unusable_gpus(self, model: str) -> dict[str, str]:
        """The GPUs on which no settings can work, each with a reason. Raises InputError as `accepted` does."""
        accepted = self.accepted(model)
        return {
            gpu: str(self.why_no_fit(accepted[-1], gpu))
            for gpu in self.spec.gpu
            if accepted and all(self.why_no_fit(each, gpu) for each in accepted)
        }

    def _combinations(self) -> list[dict[str, Any]]:
        """Only of the settings that matter to these checks. Without a search there is one, which is empty."""
        relevant = (*MEMORY_SETTINGS, *engine_of(self.spec).interdependent_settings)
        space = {name: each for name, each in self.spec.space.items() if name.startswith(relevant)}
        return search_space.combinations(space, _MAX_COMBINATIONS)
