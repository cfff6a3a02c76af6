"""One replica on one kind of GPU, as far as it is known without measuring the load in question."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from labctl.core.engine_model import Calibration, EngineModel
from labctl.simulate import uncertainty
from labctl.simulate.simulation import Simulation
from labctl.studies.estimate import Estimate

# Token counts that come from the size of a text, without a tokenizer, may be wrong by about this share.
_UNCOUNTED_ERROR = 0.2
# A limit that is not known matters once the load is this far above the one that was measured.
_MARGIN = 1.25


def engine_settings(spec: Estimate) -> dict[str, Any]:
    """Those of --set, under vLLM's own names."""
    if not spec.set:
        return {}
    from labctl.engines.vllm import vllm_checks, vllm_settings

    vllm_checks.check_names(settings := vllm_settings.parse(spec.set))
    if settings.keys() >= {"max_num_batched_tokens", "max_num_seqs"}:
        vllm_checks.check_batch({"max_model_len": 0} | settings)
    return settings


@dataclass(frozen=True)
class Deployment:
    model: EngineModel
    # For one replica. It has several engines under data parallelism.
    gpus: int
    engines: int
    price_per_hour: float | None
    # Either the calibration that gave the model, or the known error of the catalog.
    calibration: Calibration | None = None
    catalog_error: float = 0

    def step_error(self, simulation: Simulation, has_exact_lengths: bool) -> float:
        """The share by which the model's times may be wrong under this load."""
        error = uncertainty.step_error(self.calibration, simulation) if self.calibration else self.catalog_error
        return error if has_exact_lengths else error + _UNCOUNTED_ERROR

    def extrapolations(self, simulation: Simulation) -> list[str]:
        return uncertainty.extrapolations(self.calibration, simulation) if self.calibration else []

    def at_lowest_limits(self, simulation: Simulation) -> EngineModel | None:
        """A limit that no measurement reached may lie just above what was measured. None if the load stays below."""
        if not self.calibration:
            return None
        model, covered = self.model, self.calibration.covered
        if not model.max_num_seqs and simulation.most_running > _MARGIN * covered.running:
            model = replace(model, max_num_seqs=covered.running)
        if not model.cache_tokens and simulation.most_context_tokens > _MARGIN * covered.context_tokens:
            model = replace(model, cache_tokens=covered.context_tokens)
        return None if model is self.model else model
