"""Estimates how fast vLLM runs a model on a card of the catalog. docs/performance.md gives the known errors."""

import math
from dataclasses import dataclass, field

from labctl.core.engine_model import EngineModel, StepTime
from labctl.models import step_cost
from labctl.models.architecture import Weights
from labctl.models.layers import Role
from labctl.models.memory import MemoryModel
from labctl.models.step_cost import MatrixWork, SpeedFit, Work

# About 9 of 10 measurements on a GPU that the fit did not see are within this share of the estimate.
_DENSE_ERROR, _EXPERTS_ERROR = 0.17, 0.29
# The token counts at which the step time is computed. It is linear between them.
_CURVE_TOKENS = sorted({round(2 ** (half / 2)) for half in range(31)})


@dataclass(frozen=True)
class RooflineModel(MemoryModel):
    speed_fit: SpeedFit = field(default=SpeedFit(), kw_only=True)

    @property
    def step_error(self) -> float:
        """The relative error of the step time that about 9 of 10 held-out measurements stay within."""
        return _EXPERTS_ERROR if self.shape.expert_layers else _DENSE_ERROR

    def engine_model(self, request_tokens: int) -> EngineModel | None:
        """The simulator's input, for requests with about this many tokens. None if the card's speed is not known."""
        if not (work := self.work(request_tokens)):
            return None
        fit = self.speed_fit
        step = StepTime(
            tokens_s=[(tokens, step_cost.tokens_s(work, fit, tokens)) for tokens in _CURVE_TOKENS],
            decoding_s=[(0, 0), (1, step_cost.decoding_request_s(work, fit))],
            prefill_s=step_cost.prefill_s(work, fit),
            context_token_s=step_cost.context_token_s(work, fit),
            attention_s=step_cost.pair_s(work, fit),
        )
        return EngineModel(
            step=step,
            max_num_batched_tokens=self.count("max_num_batched_tokens"),
            max_num_seqs=self.count("max_num_seqs"),
            cache_tokens=max(1, int(request_tokens * self.free_cache_bytes / self.allocated_bytes(request_tokens))),
            prefix_caching=bool(self.settings.get("enable_prefix_caching", True)),
            request_s=fit.frontend_ms * 1e-3,
            input_token_s=fit.frontend_token_us * 1e-6,
            schedules_ahead=self.settings.get("async_scheduling") is not False,
        )

    def work(self, request_tokens: int) -> Work | None:
        shape, card, parallel = self.shape, self.card, self.tensor_parallel
        if not (card.bandwidth_gb_s and card.tflops):
            return None
        # The state of linear attention is read and written in each step.
        request_bytes = 2 * self.state_bytes / parallel
        context_bytes = context_flop = pair_flop = 0.0
        for layer, count in shape.attention.items():
            seen, heads = layer.window or layer.top_tokens or math.inf, count * layer.heads / parallel
            context_bytes += count * layer.index_bytes
            if seen < request_tokens:
                request_bytes += count * seen * self.token_bytes(layer)
            else:
                context_bytes += count * self.token_bytes(layer)
                context_flop += 2 * heads * layer.decode_products
            share_of_pairs = 1 - max(0, 1 - seen / request_tokens) ** 2
            pair_flop += 2 * heads * layer.prefill_products * share_of_pairs

        # Each layer has two all-reduces of 16-bit values. In each, a GPU sends nearly twice the data.
        hops = 2 * shape.layers * math.log2(parallel)
        sent_bytes = 2 * shape.layers * shape.hidden * 2 * 2 * (1 - 1 / parallel)
        dense = {kind: count for kind, count in shape.weights.items() if kind.role == "dense"}
        scaled = sum(count for kind, count in dense.items() if self._scales_inputs(kind))
        return Work(
            bytes_per_s=card.bandwidth_gb_s * 1e9,
            flops=card.tflops * 1e12,
            layers=shape.layers,
            routing_layers=shape.expert_layers,
            scaling_layers=shape.layers * scaled / max(1, sum(dense.values())),
            hidden=shape.hidden,
            dense=self._matrix_work(card.tflops, "dense", "router"),
            experts=self._matrix_work(card.tflops, "expert"),
            head=self._matrix_work(card.tflops, "head"),
            active_share=shape.chosen_experts / max(1, shape.experts),
            engines=self.count("data_parallel_size"),
            link_hops=hops if card.link_gb_s else 0,
            link_token_s=sent_bytes / (card.link_gb_s * 1e9) if card.link_gb_s else 0,
            pcie_hops=0 if card.link_gb_s else hops,
            pcie_token_bytes=0 if card.link_gb_s else sent_bytes,
            request_bytes=request_bytes,
            context_bytes=context_bytes,
            context_flop=context_flop,
            pair_flop=pair_flop,
        )

    def _low_precision_tflops(self, kind: Weights) -> float | None:
        """None if the card multiplies these weights in 16 bits."""
        return {8: self.card.fp8_tflops, 4: self.card.fp4_tflops}.get(self.format_of(kind).compute_bits)

    def _scales_inputs(self, kind: Weights) -> bool:
        stored_as = self.format_of(kind)
        return stored_as.compute_bits == 8 and bool(self.card.fp8_tflops) and not stored_as.has_fixed_input_scale

    def _matrix_work(self, tflops: float, *roles: Role) -> MatrixWork:
        size_bytes = parameters = packed = peak_token_s = 0.0
        for kind in (kind for kind in self.shape.weights if kind.role in roles):
            count = self.shape.weights[kind] * self.shape.size_correction / self.split_of(kind)
            low_tflops = self._low_precision_tflops(kind)
            size_bytes += self.shard_bytes(kind)
            parameters += count
            peak_token_s += 2 * count / ((low_tflops or tflops) * 1e12)
            # MXFP4 has faster kernels of its own.
            if self.format_of(kind).bits < 16 and not low_tflops and self.shape.quantization != "mxfp4":
                packed += count
        return MatrixWork(size_bytes, parameters, packed, peak_token_s)
