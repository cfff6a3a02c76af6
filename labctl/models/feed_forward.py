"""The matrices in the feed-forward part of a layer."""

from labctl.core.errors import InputError
from labctl.models.config_fields import ConfigFields, not_modelled
from labctl.models.layers import Matrix, Role

# The feed-forward layers of these model types, or with these activations, have two matrices instead of three.
_UNGATED = ("gpt2", "gptj", "gpt_neox", "gpt_bigcode", "opt", "bloom", "falcon", "mpt", "phi", "starcoder2", "codegen")
_UNGATED_ACTIVATIONS = ("relu2", "xielu")
# Where a layer's experts are in the checkpoint, if not under `mlp`.
_EXPERT_PATHS = {
    "mixtral": "block_sparse_moe.",
    "minimax_m2": "block_sparse_moe.",
    "llama4_text": "feed_forward.",
    "gemma4_text": "",
}


class FeedForward:
    """A dense MLP, or experts of which a router chooses some for each token."""

    def __init__(self, fields: ConfigFields, hidden: int) -> None:
        self._fields, self._hidden = fields, hidden
        self.width = fields.number("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", default=4 * hidden)
        self._dense_width = fields.number("intermediate_size_mlp", default=self.width)
        self.experts = fields.number("num_local_experts", "num_experts", "n_routed_experts", default=0)
        self.expert_width = fields.number("moe_intermediate_size", "expert_intermediate_size", default=self.width)
        chosen = "num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"
        self.chosen_experts = fields.number(*chosen) if self.experts else 0
        if self.chosen_experts > self.experts:
            raise InputError("its config.json gives no usable num_experts_per_tok")

    def matrices(self, layer: int) -> list[Matrix]:
        fields = self._fields
        path = _EXPERT_PATHS.get(fields.model_type, "mlp.")
        if not self._has_experts(layer):
            return self._mlp(path or "mlp.", self._dense_width)
        matrices = self._mlp(f"{path}experts.0.", self.experts * self.expert_width, "expert")
        matrices.append(Matrix(f"{path}gate", self._hidden * self.experts, "router", max_split=1))
        # Every token passes through these as well.
        if fields.model_type == "gemma4_text":
            return matrices + self._mlp("mlp.", self.width)
        if fields.model_type == "llama4_text":
            return matrices + self._mlp(f"{path}shared_expert.", self.width)
        if shared := fields.number("n_shared_experts", "num_shared_experts", default=0):
            return matrices + self._mlp(f"{path}shared_experts.", shared * self.expert_width)
        width = fields.number("shared_expert_intermediate_size", default=0)
        return matrices + self._mlp(f"{path}shared_expert.", width)

    def _has_experts(self, layer: int) -> bool:
        fields = self._fields
        kind, listed = fields.of_layer("mlp_layer_types", layer), fields.get("moe_layers")
        step = fields.number("decoder_sparse_step", "interleave_moe_layer_step", default=1)
        by_rule = layer >= fields.number("first_k_dense_replace", default=0) and (layer + 1) % step == 0
        if fields.get("moe_layer_freq") not in (None, 1):
            raise not_modelled("moe_layer_freq")
        if layer in (fields.get("mlp_only_layers") or ()) or not self.experts or fields.is_false("enable_moe_block"):
            return False
        if kind:
            return bool(kind == "sparse")
        return layer in listed if listed else by_rule

    def _mlp(self, path: str, width: int, role: Role = "dense") -> list[Matrix]:
        is_ungated = self._fields.model_type in _UNGATED or self._fields.get("hidden_act") in _UNGATED_ACTIVATIONS
        names = ("up_proj", "down_proj") if is_ungated else ("gate_proj", "up_proj", "down_proj")
        return [Matrix(path + name, self._hidden * width, role) for name in names]
