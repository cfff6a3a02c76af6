"""The statistics of `quality`. Tokens of one text are related, so each interval treats a text as one cluster."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from labctl.core.results import Interval
from labctl.metrics.intervals import ALPHA, binomial

# Servers round their log-probabilities, so a probability below this cannot be told from 0.
_SMALLEST_PROBABILITY = 1e-7
_NORMAL_QUANTILE = 1.96

# One value for each token, in one list for each text.
ByText = Sequence[Sequence[float]]


def divergence(reference: Mapping[str, float], other: Mapping[str, float]) -> float | None:
    """The KL divergence in nats, from the top log-probabilities of each side. None if either lists fewer than two.

    All the tokens that the reference does not list count as one outcome, so this is below the true value. A
    token that only the reference lists gets its share of the other side's remaining probability, but no more than the
    least that the other side lists.
    """
    if len(reference) < 2 or len(other) < 2:
        return None
    p = {token: math.exp(min(0, logprob)) for token, logprob in reference.items()}
    q = {token: math.exp(min(0, logprob)) for token, logprob in other.items()}
    p_not_shared = max(_SMALLEST_PROBABILITY, 1 - sum(p[token] for token in p if token in q))
    scale, least = max(0, 1 - sum(q.values())) / p_not_shared, min(q.values())
    pairs = [(each, q.get(token, min(least, each * scale))) for token, each in p.items()]
    pairs.append((1 - sum(p.values()), 1 - sum(each for _, each in pairs)))
    floor = _SMALLEST_PROBABILITY
    return max(0.0, sum(a * math.log(a / max(b, floor)) for a, b in pairs if a > floor))


def clustered_share(hits: ByText) -> tuple[float, Interval]:
    """Korn and Graubard's interval: the exact binomial one, for the number of tokens that the sample is worth."""
    share, margin = _mean_and_margin(hits)
    if margin is None:
        return share, (None, None)
    tokens = sum(map(len, hits))
    effective = share * (1 - share) * (_NORMAL_QUANTILE / margin) ** 2 if margin else tokens
    return share, binomial(share, min(tokens, effective))


def clustered_mean(values: ByText) -> tuple[float, Interval]:
    """For values that cannot be negative and have a long tail. The interval is symmetric in their logarithm."""
    mean, margin = _mean_and_margin(values)
    if margin is None:
        return mean, (None, None)
    factor = math.exp(margin / mean) if mean else 1
    return mean, (mean / factor, mean * factor)


def paired_difference(reference: Sequence[bool], other: Sequence[bool]) -> tuple[float, tuple[float, float]]:
    """The other side's accuracy minus the reference's, on the same rows.

    The interval is Agresti and Min's (Statistics in Medicine 24, 2005), which holds even if few rows differ.
    """
    gained = sum(b and not a for a, b in zip(reference, other, strict=True))
    lost = sum(a and not b for a, b in zip(reference, other, strict=True))
    rows = len(reference) + 2
    margin = _NORMAL_QUANTILE * math.sqrt(gained + lost + 1 - (gained - lost) ** 2 / rows) / rows
    middle = (gained - lost) / rows
    return (gained - lost) / len(reference), (max(-1, middle - margin), min(1, middle + margin))


def rarest_fault_seen(texts: int) -> float:
    """A fault that affects this share of all texts is in the sample with a probability of 95%."""
    return float(1 - ALPHA ** (1 / texts))


def _mean_and_margin(values: ByText) -> tuple[float, float | None]:
    """The mean over all tokens, and half the width of its interval. That is None with only one text."""
    from scipy.special import stdtrit

    sums, sizes = np.array([(sum(each), len(each)) for each in values if each], dtype=float).T
    mean, texts = float(sums.sum() / sizes.sum()), len(sizes)
    if texts < 2:
        return mean, None
    variance = texts / (texts - 1) * ((sums - mean * sizes) ** 2).sum() / sizes.sum() ** 2
    return mean, float(stdtrit(texts - 1, 1 - ALPHA / 2)) * math.sqrt(variance)
