"""Why an engine surely cannot start, found before a GPU is held.

The command, the operator, the fetch step and each trial of a search all ask here, with as much as they know.
"""

import contextlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from labctl.core.errors import InputError
from labctl.engines.triton import triton_server
from labctl.engines.vllm import vllm_checks, vllm_settings
from labctl.lab.config import Lab
from labctl.models.architecture import context_of, shape_of
from labctl.models.roofline import MEMORY_SETTINGS, Deployment
from labctl.spec import search_space
from labctl.spec.target import EngineOptions

# A search with more combinations than this to look through is taken to have a possible one.
_MOST_COMBINATIONS = 2000


def given_settings(spec: EngineOptions, more: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Those of --set with `more` over them, as the engine spells them."""
    given = {**spec.set, **(more or {})}
    if spec.engine == "triton":
        return triton_server.Settings.parse(given).model_dump(exclude_none=True) | {"gpu_memory_utilization": 1}
    return vllm_settings.parse(given)


def streams_of(spec: EngineOptions) -> int:
    """The most requests that one engine gets at once, or 0 under a rate."""
    return math.ceil(max(spec.concurrency, default=0) / spec.replicas)


@dataclass(frozen=True)
class Checks:
    spec: EngineOptions
    lab: Lab
    request_tokens: int
    # The model's config.json, if it has been read.
    config: Mapping[str, Any] | None = None

    def refusal(self, more: Mapping[str, Any]) -> str | None:
        """Why the engine refuses the spec's settings with `more` over them, on any GPU."""
        try:
            settings = given_settings(self.spec, more)
            if self.spec.engine != "triton":
                context = context_of(self.config or {})
                settings = vllm_settings.sized(settings, self.request_tokens, context, streams_of(self.spec))
                vllm_checks.check(settings, self.lab.images.has_usual_vllm)
                if self.config is not None and "VLLM_ALLOW_LONG_MAX_MODEL_LEN" not in json.dumps(self.lab.values):
                    vllm_checks.check_context(settings, self.config, self.lab.images.has_usual_vllm)
        except InputError as error:
            return str(error)
        return None

    def misfit(self, more: Mapping[str, Any], gpu: str) -> str | None:
        """Why the model cannot be placed on this kind of GPU. A model that cannot be estimated is tried."""
        settings, reason = given_settings(self.spec, more), None
        if (config := self.config and vllm_checks.overridden(self.config, settings)) and gpu in self.lab.cards:
            with contextlib.suppress(InputError, AttributeError, TypeError):
                deployment = Deployment(shape_of(config), self.lab.cards[gpu], settings)
                reason = deployment.obstacle(self.request_tokens, surely=True)
        return f"it does not fit: {reason}" if reason else None

    def accepted(self, model: str = "") -> list[dict[str, Any]]:
        """The combinations of the spec's space that the engine takes. Raises InputError if there is none."""
        combinations = self._combinations()
        reasons = [self.refusal(each) for each in combinations]
        if reasons and all(reasons):
            where = "--set and --space leave nothing to try" if self.spec.space else "--set"
            raise InputError(f"{where}{f' for {model}' if model else ''}: {reasons[0]}")
        return [each for each, reason in zip(combinations, reasons, strict=True) if not reason]

    def misfits(self, model: str) -> dict[str, str]:
        """The GPUs on which no settings can work, each with a reason. Raises InputError as `accepted` does."""
        accepted, found = self.accepted(model), {}
        for gpu in self.spec.gpu:
            if accepted and all(self.misfit(each, gpu) for each in accepted):
                found[gpu] = str(self.misfit(accepted[-1], gpu))
        return found

    def _combinations(self) -> list[dict[str, Any]]:
        """Of the settings that bear on these checks. Without a search there is one: no further settings."""
        bearing = (*MEMORY_SETTINGS, *vllm_checks.INTERDEPENDENT)
        space = {name: each for name, each in self.spec.space.items() if name.startswith(bearing)}
        return search_space.combinations(space, _MOST_COMBINATIONS)
