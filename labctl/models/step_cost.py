"""How long a step of vLLM takes, from the work in it and the share of a GPU's peak speed that kernels reach.

The functions use arithmetic only, so that `benchmarks.estimate` can fit the constants on arrays of deployments.
"""

from typing import NamedTuple


class SpeedFit(NamedTuple):
    """Fitted by `benchmarks.estimate`."""

    # The share of peak bandwidth reached when reading dense weights, experts and the KV cache.
    dense_bandwidth: float = 0.778
    expert_bandwidth: float = 0.799
    cache_bandwidth: float = 0.815
    # The share of peak FLOPS reached in dense layers, in experts and in attention.
    dense_compute: float = 1
    expert_compute: float = 0.329
    attention_compute: float = 0.222
    # The small kernels of a layer take this long whatever the batch, and those that route to experts in addition.
    layer_us: float = 48.2
    expert_layer_us: float = 23.2
    # What a token moves through memory in a layer besides the weights, for each hidden dimension.
    activation_bytes: float = 115
    # How evenly tokens spread over the experts: the shape of a gamma distribution of their popularity.
    routing_evenness: float = 1.22
    # An all-reduce: its latency each time that the GPUs double, and the share of the link's speed that it reaches.
    link_us: float = 3.99
    link_bandwidth: float = 1
    pcie_us: float = 23
    pcie_gb_s: float = 16.2
    # For each decoding request: sampling and the scheduler's work.
    request_us: float = 3.95
    # For each layer of a step with prompt tokens, whose kernels the CPU launches one by one.
    prefill_layer_us: float = 428
    # Outside the engine: HTTP and tokenising.
    frontend_ms: float = 8.41
    frontend_token_us: float = 3.2


class Work(NamedTuple):
    """The work of one GPU. Times are at the card's peak speed."""

    layers: float
    expert_layers: float
    # Reading all weights of the kind once, and multiplying one token by those that it uses.
    dense_read_s: float
    dense_token_s: float
    expert_read_s: float
    expert_token_s: float
    # The share of the experts that one token passes through, and how many engines send tokens to them.
    active_share: float
    engines: float
    # Moving one byte for each hidden dimension and layer through memory.
    activation_s: float
    # For all of a step's all-reduces: their number times log2 of the GPUs, and what they send for a token.
    link_hops: float
    link_token_s: float
    pcie_hops: float
    pcie_token_bytes: float
    # For a decoding request: its logits, and what it reads whatever the length of its context.
    head_token_s: float
    request_read_s: float
    # For one token of a decoding request's context, and for a pair of tokens in a prompt.
    context_read_s: float
    context_compute_s: float
    pair_compute_s: float


def tokens_s(work: Work, fit: SpeedFit, tokens: float) -> float:
    """The time of a step with this many tokens, without attention and sampling."""
    fixed_us = work.layers * fit.layer_us + work.expert_layers * fit.expert_layer_us
    fixed_us += work.link_hops * fit.link_us + work.pcie_hops * fit.pcie_us
    moving_s = work.activation_s * fit.activation_bytes
    moving_s += work.link_token_s / fit.link_bandwidth + work.pcie_token_bytes / (fit.pcie_gb_s * 1e9)
    dense_s = _overlapped(work.dense_read_s / fit.dense_bandwidth, tokens * work.dense_token_s / fit.dense_compute)
    # The first token chooses its experts. Each other expert is missed by all further tokens with this probability.
    routed = tokens * work.engines
    missed: float = (1 + (routed - 1) * work.active_share / fit.routing_evenness) ** -fit.routing_evenness
    read_s = work.expert_read_s * (1 - (1 - work.active_share) * missed) / fit.expert_bandwidth
    expert_s = _overlapped(read_s, routed * work.expert_token_s / fit.expert_compute)
    return fixed_us * 1e-6 + tokens * moving_s + dense_s + expert_s


def decoding_request_s(work: Work, fit: SpeedFit) -> float:
    return fit.request_us * 1e-6 + work.head_token_s / fit.dense_compute + work.request_read_s / fit.cache_bandwidth


def context_token_s(work: Work, fit: SpeedFit) -> float:
    return _overlapped(work.context_read_s / fit.cache_bandwidth, work.context_compute_s / fit.attention_compute)


def pair_s(work: Work, fit: SpeedFit) -> float:
    return work.pair_compute_s / fit.attention_compute


def prefill_s(work: Work, fit: SpeedFit) -> float:
    return work.layers * fit.prefill_layer_us * 1e-6


def _overlapped(read_s: float, compute_s: float) -> float:
    """A kernel reads and computes at once, but not perfectly: the roofline has a round corner."""
    overlapped_s: float = (read_s**2 + compute_s**2) ** 0.5
    return overlapped_s
