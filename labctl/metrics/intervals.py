"""95% confidence intervals for autocorrelated samples.

Requests that wait in the same queue are slow together, so they carry less information than independent ones. Each
interval here uses the effective sample size instead of the number of values.
"""

import math

import numpy as np

from labctl.core.results import Interval
from labctl.metrics.columns import Flags, Floats

ALPHA = 0.05


def effective_size(values: Floats | Flags) -> float:
    """Returns the number of independent values that would estimate the mean as precisely as this sequence does.

    The autocorrelation is summed with Geyer's initial positive sequence (Statistical Science 7, 1992). The sum is then
    doubled, because a short sample misses a queue's longest busy periods and so underestimates it.
    """
    size = len(values)
    if size < 4 or values.min() == values.max():
        return float(size)
    spectrum = np.fft.rfft(values - values.mean(), 1 << (2 * size).bit_length())
    covariance = np.fft.irfft(np.abs(spectrum) ** 2)[: size - size % 2]
    if covariance[1] / covariance[0] < 2 / math.sqrt(size):  # The autocorrelation is not significant.
        return float(size)
    pairs = (covariance[0::2] + covariance[1::2]) / covariance[0]
    positive = pairs[np.logical_and.accumulate(pairs > 0)]
    return max(1.0, size / (1 + 4 * (float(positive.sum()) - 1)))


def of_mean(values: Floats) -> Interval:
    """Student's interval for the mean of a quantity that cannot be negative."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return None, None
    size = effective_size(values)
    # The correlation is itself estimated, from about a third as many independent stretches.
    freedom = size - 1 if size == len(values) else size / 3
    half = float(stdtrit(max(freedom, 1), 1 - ALPHA / 2) * values.std(ddof=1)) / math.sqrt(size)
    return max(0.0, float(values.mean()) - half), float(values.mean()) + half


def of_share(hits: Flags) -> tuple[float, float]:
    """Clopper and Pearson's exact interval."""
    return binomial(float(hits.mean()), effective_size(hits))


def of_quantile(values: Floats, level: float) -> Interval:
    """The two order statistics that enclose the quantile, whatever the distribution.

    An end is None when the true quantile may lie beyond every value seen: with independent
    values, the upper one takes 59 of them for p95 and 299 for p99.
    """
    size = min(effective_size(values), effective_size(values <= np.quantile(values, level)))
    low, high = np.quantile(values, binomial(level, size))
    return (
        float(low) if (1 - level) ** size <= ALPHA else None,
        float(high) if level**size <= ALPHA else None,
    )


def binomial(share: float, size: float) -> tuple[float, float]:
    from scipy.special import betaincinv

    hits, misses = share * size, (1 - share) * size
    return (
        float(betaincinv(hits, misses + 1, ALPHA / 2)) if hits else 0.0,
        float(betaincinv(hits + 1, misses, 1 - ALPHA / 2)) if misses else 1.0,
    )
