"""What the settings of llama.cpp and of the Triton model have in common. They go by vLLM's names."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from labctl.core import notation
from labctl.core.errors import InputError, reworded, suggestion

# LLAMA_MAX_SEQ in llama.cpp.
MAX_SLOTS = 256
# llama.cpp rounds each slot's context up to a multiple of this.
_CONTEXT_STEP = 256
# Under a rate, slots are added until their contexts together reach this, which any laptop holds.
_CONTEXT_BUDGET = 65_536


def context_for(tokens: int) -> int:
    return math.ceil((tokens + 1) / _CONTEXT_STEP) * _CONTEXT_STEP


class SlotSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    engine: ClassVar[str]

    max_num_seqs: Annotated[int, Field(gt=0, le=MAX_SLOTS)] | None = None
    max_model_len: PositiveInt | None = None
    max_num_batched_tokens: PositiveInt = 2048
    threads: PositiveInt | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate({notation.key(name): value for name, value in given.items()})
        except ValidationError as invalid:
            error = invalid.errors()[0]
        name = str(error["loc"][0])
        if error["type"] == "extra_forbidden":
            hint = suggestion(name, cls.model_fields) or f"; it has {', '.join(cls.model_fields)}"
            raise InputError(f"--set: {cls.engine} has no setting {name}{hint}")
        raise InputError(f"--set {name}: {reworded(error['msg'])}")

    def sized(self, tokens: int, concurrency: int | None, on_gpu: bool, most_tokens: int | None = None) -> Self:
        """With slots and context for requests of up to `tokens`, where the user has not set them.

        Under a rate the slots do not depend on the rate, so that runs at different rates compare.
        """
        context = self.max_model_len or min(context_for(tokens), most_tokens or 2**31)
        slots = concurrency or max(2, min(64 if on_gpu else 8, _CONTEXT_BUDGET // context))
        return self.model_copy(
            update={"max_model_len": context, "max_num_seqs": self.max_num_seqs or min(slots, MAX_SLOTS)}
        )
