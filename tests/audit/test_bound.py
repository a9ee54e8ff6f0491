"""The statistics, on simulated scores."""

import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.stats import binom, norm

from fedsim.audit.bound import ceiling, fitted_bound, lower_bound, rules_out
from fedsim.privacy import accounting

SIGMA = 3.7306  # epsilon 1 at 1e-5


def likeliest(mu, guesses, right):
    """The most chance of so many right guesses, when every canary is guessed: a linear program
    over the chances of each count, held to the paper's inequality by tangents to its curve.
    """
    counts, rows, limits = np.arange(guesses + 1), [], []
    for least in counts:
        hits, misses = ((counts >= least) * counts, (counts >= least - 1) * (guesses - counts))
        for z in np.linspace(-5, 5, 81):  # hits <= Phi(Phi^-1(misses) + mu), which is concave
            slope = norm.pdf(z + mu) / norm.pdf(z)
            rows.append((hits - slope * misses) / guesses / (1 + slope))
            limits.append((norm.cdf(z + mu) - slope * norm.cdf(z)) / (1 + slope))
    return -linprog(-1.0 * (counts >= right), rows, limits, [np.ones(guesses + 1)], [1]).fun


@pytest.mark.parametrize(("mu", "right"), [(0.2, 26), (0.5, 28), (0.5, 30), (1.0, 30)])
def test_the_recursion_rules_out_no_chance_that_a_linear_program_can_reach(mu, right):
    most = likeliest(mu, 30, right)
    assert most >= binom.sf(right - 1, 30, norm.cdf(mu / 2))  # which the real mechanism reaches
    assert not rules_out(mu, 30, 30, right, 0.98 * most)
    assert rules_out(mu, 30, 30, right, min(1, 3 * most))


def test_perfect_scores_reach_the_ceiling_which_delta_lowers():
    coins = np.random.default_rng(0).random(1024) < 0.5
    assert lower_bound(coins * 1.0, coins, 1e-5).epsilon == ceiling(1024, 1e-5)
    assert ceiling(1024, 1e-7) > ceiling(1024, 1e-5) > ceiling(1024, 1e-3) > 5


def test_equal_scores_show_nothing():
    coins = np.random.default_rng(0).random(1024) < 0.5
    assert lower_bound(np.zeros(1024), coins, 1e-5).epsilon == 0
    assert fitted_bound(np.zeros(1024), coins, 1e-5) == 0


def bounds(mechanism, trials):
    """By guesses and by the fit, for each trial."""
    random, found = np.random.default_rng(0), []
    for coins in random.random((trials, 2048)) < 0.5:
        scores = mechanism(coins, random)
        found.append([lower_bound(scores, coins, 1e-5).epsilon, fitted_bound(scores, coins, 1e-5)])
    return np.array(found)


@pytest.mark.parametrize(
    ("noise", "guessed", "fitted"), [(1, 0, 0), (0.5, 0.6, 0.95), (0.25, 1, 1)]
)
def test_the_gaussian_mechanism_passes_and_less_of_its_noise_does_not(noise, guessed, fitted):
    found = bounds(lambda coins, random: coins + noise * SIGMA * random.normal(size=2048), 100)
    shares = (found > 1).mean(axis=0)
    assert (shares >= [guessed, fitted]).all() if noise < 1 else shares.sum() <= 0.05


def test_the_fit_is_the_true_epsilon_given_canaries_enough():
    random = np.random.default_rng(0)
    coins = random.random(10**6) < 0.5
    assert 0.95 < fitted_bound(coins + SIGMA * random.normal(size=10**6), coins, 1e-5) < 1


@pytest.mark.parametrize(("rate", "steps", "epsilon"), [(0.01, 20, 1), (0.1, 10, 1), (0.3, 3, 8)])
def test_sampling_gives_no_false_alarm_though_its_curve_is_not_gaussian(rate, steps, epsilon):
    sigma = accounting.calibrate(rate, steps, epsilon, 1e-5)

    def sampled(coins, random):
        return coins * random.binomial(steps, rate, 2048) + random.normal(
            0, sigma * steps**0.5, 2048
        )

    assert bounds(sampled, 40).max() < epsilon
