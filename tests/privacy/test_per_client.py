import numpy as np
import pytest

from fedsim.errors import InputError
from fedsim.privacy import accounting
from fedsim.privacy.accounting import rdp, subsampled_gaussian
from fedsim.privacy.accounting.per_client import Accounts, calibrate_each

DELTA = 1e-5


@pytest.fixture
def clients():
    """The rates and planned steps of sixty unequal clients, with batches of ten."""
    random = np.random.default_rng(0)
    sizes = random.integers(5, 200, 60)
    epochs = random.integers(1, 26, 60)
    return np.minimum(1, 10 / sizes), np.maximum(1, np.round(sizes / 10)).astype(int) * epochs


def forget():
    """Empties every cache, as in a fresh process."""
    for value in [*vars(subsampled_gaussian).values(), *vars(rdp).values()]:
        if hasattr(value, "cache_clear"):
            value.cache_clear()


def one_by_one(rates, sigmas, steps):
    return np.array([accounting.epsilon(*a, DELTA) for a in zip(rates, sigmas, steps, strict=True)])


@pytest.mark.parametrize("target", [0.5, 8])
def test_calibrated_clients_afford_their_steps_and_spend_their_budget(clients, target):
    rates, steps = clients
    sigmas = calibrate_each(rates, steps, target, DELTA)
    forget()
    accounts = Accounts(rates, sigmas, DELTA)
    assert (accounts.affordable(target, steps) == steps).all()
    spent = accounts.each(steps)
    assert 0.99 * target <= spent.min() <= spent.max() == accounts.largest(steps) <= target


@pytest.mark.parametrize("progress", [0.05, 0.5, 0.95])
def test_largest_is_the_maximum_whatever_was_asked_before(clients, progress):
    rates, planned = clients
    sigmas = calibrate_each(rates, planned, 3, DELTA)
    steps = np.random.default_rng(1).binomial(planned, progress)
    used = Accounts(rates, sigmas, DELTA)
    used.affordable(3, planned)
    largest = used.largest(steps)
    forget()
    assert Accounts(rates, sigmas, DELTA).largest(steps) == largest
    assert largest == one_by_one(rates, sigmas, steps).max() <= 3


def test_largest_sees_steps_beyond_those_that_were_priced():
    rates, planned = np.array([0.1, 0.2]), np.array([10, 50])
    sigmas = calibrate_each(rates, planned, 1, DELTA)
    accounts = Accounts(rates, sigmas, DELTA)
    accounts.affordable(1, planned)
    for steps in ([40, 51], [11, 200]):
        assert accounts.largest(steps) == one_by_one(rates, sigmas, steps).max() > 1


def test_largest_needs_few_accountant_calls(clients):
    rates, planned = clients
    accounts = Accounts(rates, calibrate_each(rates, planned, 3, DELTA), DELTA)
    accounts.affordable(3, planned)
    forget()
    accounts.largest(np.where(np.arange(60) < 20, planned, planned - 1))
    assert subsampled_gaussian._joint_epsilon.cache_info().misses <= 8


def test_one_sigma_affords_the_most_steps_within_the_budget(clients):
    rates, wanted = clients
    sigmas = np.full(60, 1.5)
    accounts = Accounts(rates, 1.5, DELTA)
    steps = accounts.affordable(2.5, wanted)
    short = steps < wanted
    assert (steps == 0).any() and (short & (steps > 0)).any() and (steps == wanted).any()
    assert (steps <= wanted).all()
    assert (one_by_one(rates, sigmas, steps + 1)[short] > 2.5).all()
    assert accounts.largest(steps) == one_by_one(rates, sigmas, steps).max() <= 2.5
    assert accounts.largest(wanted) == one_by_one(rates, sigmas, wanted).max()


def test_a_single_account():
    accounts = Accounts(np.array([1.0]), np.array([5.0]), DELTA)
    assert accounts.largest(np.array([20])) == pytest.approx(3.8486, rel=1e-3)
    assert accounts.affordable(3.86, np.array([1000])).tolist() == [20]


def test_clients_without_steps_or_without_noise():
    accounts = Accounts([0.1, 0.1], [0.0, 1.0], DELTA)
    assert accounts.largest([0, 0]) == 0
    assert accounts.each([1, 0]).tolist() == [np.inf, 0]
    assert accounts.affordable(100, [5, 0]).tolist() == [0, 0]


def test_bad_arrays_are_named():
    with pytest.raises(InputError, match="noise_multiplier must"):
        Accounts([0.1, 0.1], [1, np.nan], DELTA)
    with pytest.raises(InputError, match="steps needs one value for each of 2"):
        Accounts([0.1, 0.1], 1, DELTA).largest([1, 2, 3])
    with pytest.raises(InputError, match="steps must"):
        Accounts([0.1, 0.1], 1, DELTA).largest([1, -2])
