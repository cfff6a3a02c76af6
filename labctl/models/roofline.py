"""Estimates how fast vLLM runs a model on a card of the catalog. docs/performance.md gives the known errors."""

import math
from dataclasses import dataclass, field

from labctl.core.engine_model import EngineModel, StepTime
from labctl.models import step_cost
from labctl.models.architecture import Weights
from labctl.models.memory import MemoryModel
from labctl.models.step_cost import SpeedFit, Work

# About 9 of 10 measurements on a GPU that the fit did not see are within this share of the estimate.
_DENSE_ERROR, _EXPERTS_ERROR = 0.3, 0.38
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
        bytes_per_s, tflops = card.bandwidth_gb_s * 1e9, {16: card.tflops, 8: card.fp8_tflops, 4: card.fp4_tflops}
        products_per_s = card.tflops * 1e12 / 2

        def read_s(*roles: str) -> float:
            return sum(self.shard_bytes(kind) for kind in shape.weights if kind.role in roles) / bytes_per_s

        def multiply_s(kind: Weights) -> float:
            speed = tflops[self.format_of(kind).compute_bits] or tflops[16] or 0
            return 2 * shape.weights[kind] / self.split_of(kind) / (speed * 1e12)

        def token_s(*roles: str) -> float:
            return sum(multiply_s(kind) for kind in shape.weights if kind.role in roles)

        # A layer's state is read and written in each step.
        request_bytes = 2 * self.state_bytes / parallel
        context_bytes = decode_products = prefill_products = 0.0
        for layer, count in shape.attention.items():
            seen = layer.window or layer.top_tokens or math.inf
            context_bytes += count * layer.index_bytes
            if seen < request_tokens:
                request_bytes += count * seen * self.token_bytes(layer)
            else:
                context_bytes += count * self.token_bytes(layer)
                decode_products += count * layer.heads / parallel * layer.decode_products
            share_of_pairs = 1 - max(0, 1 - seen / request_tokens) ** 2
            prefill_products += count * layer.heads / parallel * layer.prefill_products * share_of_pairs

        # Each layer has two all-reduces of 16-bit values. In each, a GPU sends nearly twice the data.
        hops = 2 * shape.layers * math.log2(parallel)
        sent_bytes = 2 * shape.layers * shape.hidden * 2 * 2 * (1 - 1 / parallel)
        active_share = shape.chosen_experts / max(1, shape.experts)
        return Work(
            layers=shape.layers,
            expert_layers=shape.expert_layers,
            dense_read_s=read_s("dense", "router", "head"),
            dense_token_s=token_s("dense", "router"),
            expert_read_s=read_s("expert"),
            expert_token_s=active_share * token_s("expert"),
            active_share=active_share,
            engines=self.count("data_parallel_size"),
            activation_s=shape.layers * shape.hidden / bytes_per_s,
            link_hops=hops if card.link_gb_s else 0,
            link_token_s=sent_bytes / (card.link_gb_s * 1e9) if card.link_gb_s else 0,
            pcie_hops=0 if card.link_gb_s else hops,
            pcie_token_bytes=0 if card.link_gb_s else sent_bytes,
            head_token_s=token_s("head"),
            request_read_s=request_bytes / bytes_per_s,
            context_read_s=context_bytes / bytes_per_s,
            context_compute_s=decode_products / products_per_s,
            pair_compute_s=prefill_products / products_per_s,
        )
