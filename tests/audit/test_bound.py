"""The statistic, on simulated scores."""

import math

import numpy as np
import pytest
from scipy.stats import beta

from fedsim.audit.bound import ceiling, lower_bound, p_value


@pytest.mark.parametrize(
    ("canaries", "guesses", "right", "delta", "epsilon"),
    [(100, 100, 75, 0, 0.702), (100, 100, 75, 1e-4, 0.699), (1000, 100, 75, 1e-4, 0.673)],
)
def test_the_papers_worked_examples(canaries, guesses, right, delta, epsilon):
    """Steinke et al., at 95%."""
    below, above = (p_value(canaries, guesses, right, epsilon + e, delta) for e in (-1e-3, 1e-3))
    assert below < 0.05 < above


def test_without_delta_it_is_the_best_of_four_clopper_pearson_limits():
    coins = np.arange(1024) >= 512
    coins[:-64:4] ^= True  # a quarter are misplaced, except among the highest scores
    bets = (8, 8), (32, 32), (128, 112), (512, 400)
    limits = [beta.ppf(0.05 / 4, v, r - v + 1) for r, v in bets]
    bound = lower_bound(np.arange(1024.0), coins, delta=0)
    assert (bound.guesses, bound.right) == (32, 32)
    assert bound.epsilon == pytest.approx(math.log(max(limits) / (1 - max(limits))), abs=2e-4)


def test_perfect_scores_reach_the_ceiling_which_delta_lowers():
    coins = np.random.default_rng(0).random(1024) < 0.5
    assert lower_bound(coins * 1.0, coins, 1e-5).epsilon == ceiling(1024, 1e-5)
    assert ceiling(1024, 0) > ceiling(1024, 1e-5) > ceiling(1024, 1e-3) > ceiling(1024, 0.01) == 0


def test_equal_scores_show_nothing():
    coins = np.random.default_rng(0).random(1024) < 0.5
    assert lower_bound(np.zeros(1024), coins, 1e-5).epsilon == 0


def share_above_one(mechanism, trials, delta=1e-5):
    random = np.random.default_rng(0)
    tosses = (random.random(1024) < 0.5 for _ in range(trials))
    return np.mean([lower_bound(mechanism(c, random), c, delta).epsilon > 1 for c in tosses])


def randomised_response(coins, random):
    """The worst that epsilon 1 allows: every guess is right as often as it may be."""
    return (coins ^ (random.random(len(coins)) > math.e / (1 + math.e))) * 1.0


def test_false_alarms_on_the_tightest_mechanism_stay_within_one_in_twenty():
    assert 0 < share_above_one(randomised_response, trials=400) <= 0.05


def test_what_delta_allows_is_no_alarm():
    def sometimes_tells(coins, random):
        """In one run of three, it gives away 3% of the coins: delta is 0.01."""
        is_told = (random.random(len(coins)) < 0.03) & (random.random() < 1 / 3)
        return randomised_response(coins, random) + 9 * is_told * (2 * coins - 1)

    assert share_above_one(sometimes_tells, trials=60, delta=0.01) == 0
    assert share_above_one(sometimes_tells, trials=60, delta=0) > 0.1


@pytest.mark.parametrize(("noise", "share"), [(1, 0), (0.25, 1)])
def test_the_gaussian_mechanism_passes_and_a_quarter_of_its_noise_does_not(noise, share):
    def gaussian(coins, random):
        return coins + noise * 3.7306 * random.normal(size=len(coins))  # epsilon 1 at 1e-5

    assert share_above_one(gaussian, trials=40) == share
