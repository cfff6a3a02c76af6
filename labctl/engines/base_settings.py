"""Settings for an engine that serves a fixed number of requests at once, each in a slot. They use vLLM's names."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from labctl.core import notation, validation
from labctl.core.errors import suggestion
from labctl.models.architecture import context_of
from labctl.spec.target import EngineOptions

# LLAMA_MAX_SEQ in llama.cpp.
MAX_SLOTS = 256
# llama.cpp rounds each slot's context up to a multiple of this.
_CONTEXT_STEP = 256
# Under a request rate, slots are added until their contexts total this many tokens, which fits on any laptop.
_CONTEXT_BUDGET = 65_536


def context_for(request_tokens: int, config: Mapping[str, Any]) -> int:
    """A context that holds such a request, but no longer than the model's own."""
    return min(math.ceil((request_tokens + 1) / _CONTEXT_STEP) * _CONTEXT_STEP, context_of(config) or 2**31)


def streams_per_replica(spec: EngineOptions) -> int:
    """The most sequences that one replica gets at once, or 0 under a request rate. Each text of a batch is one."""
    return math.ceil(max(spec.concurrency, default=0) / spec.replicas) * spec.batch_size


class SlotSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_num_seqs: Annotated[int, Field(gt=0, le=MAX_SLOTS)] | None = None
    max_model_len: PositiveInt | None = None
    max_num_batched_tokens: PositiveInt = 2048
    threads: PositiveInt | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any], engine_title: str) -> Self:
        def describe(problem: validation.Problem) -> str:
            name = problem.location[0]
            if problem.kind != "extra_forbidden":
                return f"--set {name}: {problem.message}"
            hint = suggestion(name, cls.model_fields) or f"; it has {', '.join(cls.model_fields)}"
            return f"--set: {engine_title} has no setting {name}{hint}"

        return validation.validate(cls, {notation.key(name): each for name, each in given.items()}, describe)

    def sized(self, spec: EngineOptions, request_tokens: int, config: Mapping[str, Any], on_gpu: bool) -> Self:
        """Fills in the number of slots and their context, unless the user has set them.

        The number of slots does not depend on the request rate, so that runs at different rates are comparable.
        """
        context = self.max_model_len or context_for(request_tokens, config)
        slots = streams_per_replica(spec) or max(2, min(64 if on_gpu else 8, _CONTEXT_BUDGET // context))
        return self.model_copy(
            update={"max_model_len": context, "max_num_seqs": self.max_num_seqs or min(slots, MAX_SLOTS)}
        )
