"""How long a step of vLLM takes, from the work in it and the share of a GPU's peak speed that kernels reach.

The functions use arithmetic only, so that `benchmarks.estimate` can fit the constants on arrays of deployments.
"""

from typing import NamedTuple


class SpeedFit(NamedTuple):
    """Fitted by `benchmarks.estimate`."""

    # The share of peak bandwidth reached when reading dense weights, experts and the KV cache.
    dense_bandwidth: float = 0.833
    expert_bandwidth: float = 0.921
    cache_bandwidth: float = 0.902
    # The share of peak FLOPS reached in dense layers, in experts and in attention.
    dense_compute: float = 1
    expert_compute: float = 0.42
    attention_compute: float = 0.349
    # A dense matrix also takes this long for each weight, whatever its format. It shows only on the fastest cards.
    dense_weight_ps: float = 0.0323
    # The faster a card, the smaller its shares of peak FLOPS. At this peak they would be halved.
    halving_pflops: float = 7.25
    # Kernels that unpack quantised weights to 16 bits need this long for each, and do not exceed these TFLOPS.
    unpacking_ps: float = 0.239
    unpacking_tflops: float = 340
    # The small kernels of a layer take this long whatever the batch. The next two are added if the layer routes to
    # experts, and if it computes scales to quantise its inputs to 8 bits.
    layer_us: float = 39.5
    routing_us: float = 27.5
    scaling_us: float = 29.9
    # What a token moves through memory in a layer besides the weights, for each hidden dimension.
    activation_bytes: float = 89
    # How evenly tokens spread over the experts: the shape of a gamma distribution of their popularity.
    routing_evenness: float = 1.85
    # The latency of an all-reduce for each doubling of the GPUs, over NVLink and over PCIe, and the speed of PCIe.
    link_us: float = 5.26
    pcie_us: float = 19.1
    pcie_gb_s: float = 13.9
    # For each decoding request: sampling and the scheduler's work.
    request_us: float = 12.5
    # For each layer in a step with prompt tokens, whose kernels the CPU launches one by one.
    prefill_layer_us: float = 240
    # Outside the engine: HTTP and tokenising.
    frontend_ms: float = 11.5
    frontend_token_us: float = 3.32


class MatrixWork(NamedTuple):
    """One GPU's part of the dense layers, or of the experts."""

    bytes: float
    parameters: float
    # The parameters that are unpacked to 16 bits, and the time to multiply a token by all at the card's peak speed.
    packed: float
    peak_token_s: float


class Work(NamedTuple):
    """The work of one GPU, and its peak speed."""

    bytes_per_s: float
    flops: float
    layers: float
    routing_layers: float
    scaling_layers: float
    hidden: float
    dense: MatrixWork
    experts: MatrixWork
    # The output layer, which only a request's last token passes through.
    head: MatrixWork
    # The share of the experts that one token passes through, and how many engines send tokens to them.
    active_share: float
    engines: float
    # For all of a step's all-reduces: their number times log2 of the GPUs, and what they send for a token.
    link_hops: float
    link_token_s: float
    pcie_hops: float
    pcie_token_bytes: float
    # What a decoding request reads whatever its length, and its work for each token of its context.
    request_bytes: float
    context_bytes: float
    context_flop: float
    # For a pair of tokens in a prompt.
    pair_flop: float


def tokens_s(work: Work, fit: SpeedFit, tokens: float) -> float:
    """The time of a step with this many tokens, without attention and sampling."""
    fixed_us = work.layers * fit.layer_us + work.routing_layers * fit.routing_us + work.scaling_layers * fit.scaling_us
    fixed_us += work.link_hops * fit.link_us + work.pcie_hops * fit.pcie_us
    moving_s = work.layers * work.hidden * fit.activation_bytes / work.bytes_per_s
    moving_s += work.link_token_s + work.pcie_token_bytes / (fit.pcie_gb_s * 1e9)
    byte_s = 1 / (work.bytes_per_s * fit.dense_bandwidth)
    dense_s = work.head.bytes * byte_s + _overlapped(
        work.dense.bytes * byte_s + work.dense.parameters * fit.dense_weight_ps * 1e-12,
        tokens * _token_s(fit, work.dense) / fit.dense_compute,
        _unpacking_s(fit, work.dense, 1, tokens),
    )
    # The first token chooses its experts. Each other expert is missed by all further tokens with this probability.
    routed = tokens * work.engines
    missed: float = (1 + (routed - 1) * work.active_share / fit.routing_evenness) ** -fit.routing_evenness
    touched = 1 - (1 - work.active_share) * missed
    experts_s = _overlapped(
        touched * work.experts.bytes / (work.bytes_per_s * fit.expert_bandwidth),
        routed * work.active_share * _token_s(fit, work.experts) / fit.expert_compute,
        _unpacking_s(fit, work.experts, touched, routed * work.active_share),
    )
    return fixed_us * 1e-6 + tokens * moving_s + dense_s + experts_s


def decoding_request_s(work: Work, fit: SpeedFit) -> float:
    read_s = work.request_bytes / (work.bytes_per_s * fit.cache_bandwidth)
    return fit.request_us * 1e-6 + _token_s(fit, work.head) / fit.dense_compute + read_s


def context_token_s(work: Work, fit: SpeedFit) -> float:
    read_s = work.context_bytes / (work.bytes_per_s * fit.cache_bandwidth)
    return _overlapped(read_s, _attention_s(work, fit, work.context_flop))


def pair_s(work: Work, fit: SpeedFit) -> float:
    return _attention_s(work, fit, work.pair_flop)


def prefill_s(work: Work, fit: SpeedFit) -> float:
    return work.layers * fit.prefill_layer_us * 1e-6


def _token_s(fit: SpeedFit, part: MatrixWork) -> float:
    return part.peak_token_s + 2 * part.parameters / (fit.halving_pflops * 1e15)


def _unpacking_s(fit: SpeedFit, part: MatrixWork, touched: float, tokens: float) -> float:
    """`touched` is the share of the weights that the step reads, and `tokens` pass through a weight on average."""
    return part.packed * 1e-12 * (touched * fit.unpacking_ps + 2 * tokens / fit.unpacking_tflops)


def _attention_s(work: Work, fit: SpeedFit, flop: float) -> float:
    return (flop / work.flops + flop / (fit.halving_pflops * 1e15)) / fit.attention_compute


def _overlapped(*times_s: float) -> float:
    """A kernel reads and computes at once, but not perfectly: the roofline has a round corner."""
    overlapped_s: float = sum(each**2 for each in times_s) ** 0.5
    return overlapped_s
