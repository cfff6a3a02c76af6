import math

import numpy as np
import pytest

from labctl.metrics import agreement


def top(probabilities, count=20):
    return {str(token): math.log(probabilities[token]) for token in np.argsort(-probabilities)[:count]}


def test_the_interval_holds_when_the_tokens_of_a_text_are_related():
    chance, covered = np.random.default_rng(0), 0
    for _ in range(400):
        hits = [list(chance.random(50) < share) for share in chance.beta(4.5, 0.5, 30)]
        _, (low, high) = agreement.clustered_share(hits)
        covered += low <= 0.9 <= high
    assert covered / 400 > 0.9  # An interval for independent tokens covers about 55%.


def test_perfect_agreement_is_not_certain_and_one_text_has_no_interval():
    assert agreement.clustered_share([[True] * 10] * 10) == (1, (pytest.approx(0.964, abs=0.001), 1))
    assert agreement.clustered_share([[True, False]]) == (0.5, (None, None))


def test_the_divergence_from_the_top_tokens_is_a_little_below_the_true_one():
    chance, true, found = np.random.default_rng(0), 0, 0
    for _ in range(200):
        logits = -1.8 * np.log(np.arange(1, 1001))
        p, q = (np.exp(each) / np.exp(each).sum() for each in (logits, logits + chance.normal(0, 0.5, 1000)))
        true, found = true + (p * np.log(p / q)).sum(), found + agreement.divergence(top(p), top(q))
    assert 0.85 * true < found < true


def test_distributions_with_no_top_token_in_common_diverge():
    assert agreement.divergence({"a": -0.1, "b": -3}, {"c": -0.1, "d": -3}) > 2
    assert agreement.divergence({"a": -0.1}, {"a": -0.1}) is None


def test_only_the_rows_that_differ_widen_the_paired_interval():
    reference = [True] * 100 + [False] * 100
    difference, (low, high) = agreement.paired_difference(reference, [False] * 10 + reference[10:])
    assert difference == -0.05
    assert -0.09 < low < high < 0
    _, (low, high) = agreement.paired_difference(reference, reference)
    assert low < 0 < high
