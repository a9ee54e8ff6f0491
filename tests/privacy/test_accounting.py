import logging
import math
import subprocess
import sys

import numpy as np
import pytest
from opacus.accountants import PRVAccountant
from scipy import integrate, optimize, stats

from fedsim.errors import InputError
from fedsim.privacy import accounting
from fedsim.privacy.accounting import prv, rdp, subsampled_gaussian

# Rate, sigma, steps and delta, then the tight epsilon from Google's dp-accounting 0.6.
REFERENCE = [
    (256 / 60000, 1.1, 14063, 1e-5, 2.3818),
    (0.01, 0.7, 120, 1e-5, 2.4612),
    (2048 / 60000, 2.15, 1160, 1e-5, 2.3761),
    (1, 5, 20, 1e-5, 3.8486),
    (0.22, 2, 70, 1e-05, 4.612),
    (0.01, 6, 1000, 1e-05, 0.17236),
    (0.05, 40, 100, 1e-06, 0.043019),
    (0.001, 0.6, 10, 1e-05, 0.3329),
    (0.5, 0.4, 300, 1e-05, 506.06),
    (0.1, 3, 19, 0.04, 0.047),
    (0.02, 1, 500, 1e-10, 4.8534),
]


def gaussian_epsilon(sigma, steps, delta):
    """Integrates the definition of delta over the Gaussian mechanism's normal privacy loss."""
    mu = math.sqrt(steps) / sigma

    def excess(z):
        def integrand(x):
            return -math.expm1(mu * (z - x)) * math.exp(-x * x / 2) / math.sqrt(2 * math.pi)

        return integrate.quad(integrand, z, z + 12, epsabs=0)[0] / delta - 1

    return mu**2 / 2 + mu * optimize.brentq(excess, -3, 20)


@pytest.mark.parametrize(("rate", "sigma", "steps", "delta", "tight"), REFERENCE)
def test_epsilon_is_within_two_percent_above_tight(rate, sigma, steps, delta, tight, caplog):
    spent = accounting.epsilon(rate, sigma, steps, delta)
    assert tight <= spent <= 1.02 * tight
    assert spent <= subsampled_gaussian.screen(rate, sigma, steps, delta)
    assert not caplog.records


@pytest.mark.parametrize("rate", [1, 1 - 1e-9], ids=["analytic", "numerical"])
@pytest.mark.parametrize(
    ("sigma", "steps", "delta"),
    [(3000, 3, 1e-7), (30, 1, 1e-5), (1, 1, 1e-12), (20, 2000, 1e-9), (2, 9, 0.1), (0.03, 5, 1e-5)],
)
def test_epsilon_without_sampling_is_the_gaussian_mechanisms(rate, sigma, steps, delta):
    exact = gaussian_epsilon(sigma, steps, delta)
    assert exact <= accounting.epsilon(rate, sigma, steps, delta) <= 1.02 * exact


@pytest.mark.parametrize("removal", [True, False])
def test_one_step_has_the_exact_epsilon_in_each_direction(removal):
    rate, sigma, delta = 0.3, 0.8, 1e-3
    outputs = np.linspace(-10, 10, 20001)
    absent = stats.norm.pdf(outputs, 0, sigma)
    present = (1 - rate) * absent + rate * stats.norm.pdf(outputs, 1, sigma)
    first, second = (present, absent) if removal else (absent, present)
    exact = optimize.brentq(
        lambda e: np.trapezoid(np.maximum(0, first - math.exp(e) * second), outputs) - delta, 0, 9
    )
    found = prv.bracket(((rate, sigma, 1),), removal, delta=delta, error=1e-3, cells=2**20)
    assert found.low == pytest.approx(exact, abs=1e-3)
    assert found.high == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize(("rate", "sigma"), [(0.01, 0.7), (0.22, 2), (0.9, 40), (1, 5)])
def test_renyi_moments_equal_opacus_at_whole_orders_and_bound_it_between(rate, sigma):
    from opacus.accountants.analysis.rdp import compute_rdp

    orders = np.array([1.5, 2, 3, 32, 512])
    theirs = compute_rdp(q=rate, noise_multiplier=sigma, steps=1, orders=orders) * (orders - 1)
    ours = [rdp.log_moment(rate, sigma, order) for order in orders]
    assert ours[0] >= theirs[0]
    assert ours[1:] == pytest.approx(theirs[1:], rel=1e-8)


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_epsilon_agrees_with_opacus_own_accountant():
    spent = accounting.epsilon(0.22, 2, 70, 1e-5)
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = [(2, 0.22, 70)]
    assert spent == pytest.approx(accountant.get_epsilon(1e-5), rel=0.01)


@pytest.mark.parametrize(("rate", "sigma", "start"), [(0.05, 0.6, 0), (0.9, 8, 0), (0.01, 1, 3000)])
def test_every_step_raises_epsilon(rate, sigma, start):
    spent = [accounting.epsilon(rate, sigma, start + n, 1e-5) for n in range(12)]
    assert (np.diff(spent) > 0).all()


def test_no_steps_cost_nothing_and_no_noise_costs_everything():
    assert accounting.epsilon(0.1, 1, 0, 1e-5) == 0
    assert accounting.epsilon(0.1, 0, 0, 1e-5) == 0
    assert accounting.epsilon(0, 1, 10, 1e-5) == 0
    assert accounting.epsilon(0.1, 0, 1, 1e-5) == math.inf


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rate", [0.5, 1])
@pytest.mark.parametrize(
    ("sigma", "steps", "delta", "least", "most"),
    [
        (1e-300, 10, 1e-5, math.inf, math.inf),
        (1e-6, 10, 1e-5, 4.9e12, 5.2e12),  # All ten steps can hit, each losing 1 / (2 sigma^2).
        (1e300, 10, 1e-5, 0, 0),
        (1, 10**15, 1e-5, 1e14, 5.1e14),
        (1, 10, 1e-300, 100, 130),
        (5, 10, 0.99, 0, 0),
    ],
)
def test_extreme_settings_give_a_number(rate, sigma, steps, delta, least, most):
    assert least <= accounting.epsilon(rate, sigma, steps, delta) <= most


def test_a_looser_bound_is_logged_once(caplog):
    with caplog.at_level(logging.WARNING):
        spent = [accounting.epsilon(0.01, 1, steps, 3e-20) for steps in (100, 200)]
    assert accounting.epsilon(0.01, 1, 100, 1e-10) < spent[0] < spent[1] < 10
    assert ["upper bound" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    ("rate", "steps", "target", "delta"),
    [
        (0.22, 70, 3, 1e-5),
        (0.004, 5000, 1, 1e-6),
        (0.05, 1, 8, 1e-5),
        (0.1, 50, 0.02, 1e-5),
        (0.01, 1000, 1e4, 1e-5),
        (0.01, 100, 1, 1e-30),
        (1, 20, 0.5, 1e-3),
    ],
)
def test_calibration_spends_nearly_all_of_the_target(rate, steps, target, delta):
    sigma = accounting.calibrate(rate, steps, target, delta)
    assert 0.99 * target <= accounting.epsilon(rate, sigma, steps, delta) <= target


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0.1, 0, 1, 1e-5), "steps and sample_rate must be above 0"),
        ((1e-6, 2, 1, 1e-5), "smaller delta"),
        ((1, 1, 1e300, 1e-5), "less extreme epsilon"),
        *(((0.1, 10, bad, 1e-5), "^epsilon must") for bad in (0, -1, math.inf, math.nan)),
    ],
)
def test_impossible_calibration_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        accounting.calibrate(*arguments)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("sample_rate", [-0.1, 1.1]),
        ("noise_multiplier", [-1]),
        ("steps", [-1, 2.5, 10**400]),
        ("delta", [0, 1]),
    ],
)
def test_a_bad_argument_is_named(name, values):
    good = {"sample_rate": 0.1, "noise_multiplier": 1, "steps": 10, "delta": 1e-5}
    for value in [*values, math.nan, math.inf]:
        with pytest.raises(InputError, match=f"^{name} must"):
            accounting.epsilon(**good | {name: value})


def test_opacus_is_imported_late_and_leaves_no_trace():
    script = """
import logging, sys
from fedsim.privacy import accounting
from fedsim.privacy.accounting import per_client
assert not {"opacus", "scipy", "torch"} & set(sys.modules)
accounting.epsilon(0.1, 50, 10, 1e-5)
assert "opacus" in sys.modules and not logging.root.handlers
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.filterwarnings("ignore:Optimal order", "ignore:divide by zero")
@pytest.mark.parametrize(
    "spend",
    [
        {(0.05, 1.2): 100, (0.2, 3.0): 40},
        {(0.05, 1.2): 100, (0.0501, 1.2): 100},
        {(1.0, 4.0): 3, (1.0, 9.0): 20},
        {(1.0, 6.0): 3, (0.01, 0.8): 500, (0.3, 5.0): 7},
    ],
)
def test_unlike_runs_add_up_as_tightly_as_one_runs_rounds(spend):
    accountant = PRVAccountant()
    accountant.history = [(sigma, rate, steps) for (rate, sigma), steps in spend.items()]
    tight = accountant.get_epsilon(1e-5) - 0.01  # less the error that it adds
    assert tight - 0.01 <= accounting.joint_epsilon(spend, 1e-5) <= 1.02 * tight


def test_steps_that_differ_by_a_hair_cost_what_like_ones_do():
    spend = {(0.02, 1.0 + k * 1e-9): 100 for k in range(5)}
    alike = accounting.epsilon(0.02, 1.0, 500, 1e-5)
    assert accounting.joint_epsilon(spend, 1e-5) == pytest.approx(alike, rel=1e-4)
