"""Skellam noise, its accountant, and the step that the sites take together."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import logsumexp

import fedsim
from fedsim.audit import audit
from fedsim.dpsgd.noise import SecureNoise
from fedsim.errors import InputError
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import prepare
from fedsim.privacy.accounting import skellam
from fedsim.privacy.shared_noise import centred_poisson, skellam_noise
from fedsim.simulation.forecast import forecast
from tests.deploy.post import experiment

pytestmark = pytest.mark.usefixtures("no_report")

SECURE = {"server.secure_aggregation": True}
SHARED = SECURE | {
    "client.steps": 1,
    "privacy": {"level": "sample", "noise": "shared", "noise_multiplier": 2.0},
}


def test_the_reference_value():
    assert skellam.sensitivities(65536) == (256 * (2**15 + 256), 2**15 + 256)
    assert skellam.epsilon({(1, 15, 65536): 100}, 1e-5) == pytest.approx(3.01977, abs=1e-5)
    assert skellam.epsilon({(1, 15, None): 100}, 1e-5) == pytest.approx(2.99189, abs=1e-5)


# From dp-accounting 0.7's RdpAccountant at the same orders. It has the Gaussian, and no Skellam.
@pytest.mark.parametrize(
    ("rate", "sigma", "steps", "theirs"),
    [(0.1, 4.3, 100, 0.9939869), (0.01, 1.1, 1000, 1.7252908), (1, 5, 20, 4.1619116)],
)
def test_it_is_just_above_dp_accountings_gaussian(rate, sigma, steps, theirs):
    assert skellam.epsilon({(rate, sigma, None): steps}, 1e-5) == pytest.approx(theirs, rel=1e-6)
    assert theirs < skellam.epsilon({(rate, sigma, 4420): steps}, 1e-5) < 1.01 * theirs


@pytest.mark.parametrize("variance", [2, 10, 60])
@pytest.mark.parametrize("shift", [1, 3])
def test_the_bound_is_above_exact_sums_in_both_directions(variance, shift):
    values, half = np.arange(-110, 111), variance / 2
    without, moved = (stats.skellam.logpmf(values - by, half, half) for by in (0, shift))
    kept = np.isfinite(without) & np.isfinite(moved)
    without, moved = without[kept], moved[kept]
    assert np.exp(without).sum() == pytest.approx(1)
    whole = skellam.divergence(np.arange(2, 9), variance, shift, shift)
    for rate in (0.01, 0.2, 0.9):
        mixed = np.logaddexp(math.log1p(-rate) + without, math.log(rate) + moved)
        for order in (2, 3, 5, 8):
            removal, addition = (
                logsumexp(order * p + (1 - order) * q) / (order - 1)
                for p, q in ((mixed, without), (without, mixed))
            )
            assert 0 < addition <= removal <= skellam.subsampled(rate, order, whole)


@pytest.mark.parametrize("sigma", [2e-3, 1, 15, skellam.MOST_NOISE])
def test_the_noises_variance_parity_and_shape(sigma):
    variance = (sigma * skellam.SCALE) ** 2
    noise = skellam_noise(SecureNoise(bytes(32)), variance, 200_000)
    assert noise.var() == pytest.approx(variance, rel=0.012)
    assert np.bincount(noise % 4) / len(noise) == pytest.approx([0.25] * 4, abs=0.004)
    assert stats.kurtosis(noise.astype(float)) == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize("mean", [1024, 10**9])
def test_the_draws_are_poisson(mean):
    draws = mean + centred_poisson(SecureNoise(bytes(32)), mean, 400_000)
    edges = np.round(mean + math.sqrt(mean) * np.linspace(-3.5, 3.5, 60))
    expected = np.diff([0, *stats.poisson.cdf(edges, mean), 1]) * len(draws)
    assert stats.chisquare(np.bincount(np.searchsorted(edges, draws)), expected).pvalue > 0.01


def first_gradient(settings, out, **objects):
    found = []
    fedsim.simulate(
        experiment(settings).updated({"rounds": 1}),
        out=out,
        on_round=lambda round: found.append(round.learner.get_grad_tensor().double()),
        verbose=False,
        **objects,
    )
    return found[0]


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_without_noise_it_is_the_usual_step(engine, tmp_path):
    both = {"engine": engine, "client.batch_size": 1000, "privacy.noise_multiplier": 0.0}
    shared = first_gradient(SHARED | both, tmp_path / "shared")
    usual = first_gradient(SHARED | both | {"privacy.noise": "independent"}, tmp_path / "usual")
    assert usual.norm() > 1e-3
    torch.testing.assert_close(shared, usual, rtol=0, atol=2e-7)


@pytest.mark.parametrize(("honest", "variance"), [(3, 1), (2, 1.5), (1, 3)])
def test_the_sum_has_each_sites_share_of_the_variance(honest, variance, tmp_path):
    settings = {"privacy.honest_sites": honest, "privacy.noise_multiplier": 500.0}
    settings |= {"model.hidden": [2000], "privacy.clip": 0.5, "client.optimizer.lr": 0.1}
    noise = first_gradient(SHARED | settings, tmp_path / "run") / 0.1 * (3 * 8)
    assert noise.var() == pytest.approx(variance * (500 * 0.5) ** 2, rel=0.04)


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_one_row_moves_the_integers_by_no_more_than_is_accounted(engine, tmp_path):
    random, clip = torch.Generator().manual_seed(0), 0.01
    x, y = 100 * torch.randn(31, 6, generator=random), torch.arange(31) % 3

    def integers(first):
        sites = [slice(first, 11), slice(11, 20), slice(20, 31)]
        data = [torch.utils.data.TensorDataset(x[site], y[site]) for site in sites]
        settings = {"engine": engine, "client.batch_size": 99, "privacy.noise_multiplier": 0.0}
        settings |= {"privacy.clip": clip, "client.optimizer.lr": 1e4}
        settings["data"] = {"num_classes": 3, "test_fraction": 0.0}
        mean = first_gradient(SHARED | settings, tmp_path / str(first), clients=data)
        return mean / 1e4 * (31 - first) / clip * skellam.SCALE

    sums = [integers(first) for first in range(4)]
    assert (sums[0] - sums[0].round()).abs().max() < 0.1
    most = skellam.sensitivities(len(sums[0]))
    moves = (torch.stack(sums).round()).diff(dim=0)
    assert moves.norm(1, dim=1).max() <= most[0]
    assert 0.99 * skellam.SCALE < moves.norm(dim=1).max() <= most[1]


def test_one_sigma_for_the_largest_rate_and_both_epsilons_through_a_resume(tmp_path):
    given = experiment(SHARED | {"rounds": 4}).updated({"privacy.epsilon": 1.0})
    mechanism, told = prepare(given, Objects()).privacy, forecast(given)
    (sigma,), size = set(mechanism.noise_multipliers), mechanism.coordinates
    assert 0.99 < told["epsilon"] == skellam.epsilon({(8 / 16, sigma, size): 4}, 1e-5) <= 1
    alone = skellam.epsilon({(8 / 16, sigma / 3**0.5, size): 4}, 1e-5)
    stated = float(told["guarantee"]["If all other sites collude"].split()[1])
    assert 1.7 < alone <= stated < alone + 1e-3
    whole = fedsim.simulate(given, out=tmp_path / "whole", verbose=False)
    assert whole.summary["privacy"]["guarantee"] == told["guarantee"]

    longer = given.updated({"rounds": 9})
    run = fedsim.simulate(longer, out=tmp_path / "whole", resume=True, verbose=False)
    assert (run.summary["status"], run.summary["epsilon"]) == ("budget spent", told["epsilon"])


@pytest.mark.parametrize("part", [1, 0.25])
def test_an_audit_of_the_sum_passes_and_catches_too_little_noise(part, monkeypatch):
    def noise(source, variance, count):
        return skellam_noise(source, part**2 * variance, count)

    monkeypatch.setattr("fedsim.privacy.shared_noise.skellam_noise", noise)
    monkeypatch.setattr("fedsim.audit.api.canary_count", lambda *_: 4096)
    data = {"source": "digits", "clients": 3}
    settings = {"rounds": 1, "data": data, "model": "linear", "client.batch_size": 2000}
    given = experiment(SHARED | settings).updated({"privacy.epsilon": 1.0})
    assert audit(given).is_refuted == (part < 1)


def test_the_run_ends_with_the_first_sites_budget(tmp_path):
    privacy = {"level": "sample", "noise_multiplier": 3.0, "epsilon": 1.5}
    given = experiment(SECURE | {"rounds": 50, "client.steps": 1, "privacy": privacy})
    run = fedsim.simulate(given, out=tmp_path / "run", verbose=False)
    assert run.summary["status"] == "budget spent"
    assert set(run.rounds["clients"]) == {3}


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        (SECURE, {"privacy.level": "client", "privacy.epsilon": 1.0}),
        (SECURE, {"client.compression": "top-k"}),
        (SECURE, {"server.buffer": 2}),
        (SECURE, {"server.sampler": "power-of-choice"}),
        (SECURE, {"server.clients_per_round": 2}),
        (SECURE, {"server.strategy": "FedMedian"}),
        (SECURE, {"faults.dropout": 0.1}),
        (SECURE, {"faults.deadline": 1.0}),
        (SECURE, {"data.clients": 2, "data.partition": "iid"}),
        (SHARED, {"client.steps": 2}),
        (SHARED, {"client.method": "FedPer"}),
        (SHARED, {"client.optimizer": "adam"}),
        (SHARED, {"client.optimizer": {"momentum": 0.9}}),
        (SHARED, {"client.callbacks": [{"name": "GradientClipping", "max_norm": 1.0}]}),
        (SHARED, {"privacy.microbatch_size": 2}),
        (SHARED, {"privacy.honest_sites": 4}),
        (SHARED, {"privacy.noise_multiplier": 1e6}),
        (SHARED, {"faults.hostile": 0.5}),
    ],
)
def test_what_has_no_proof_is_refused_by_its_key(base, settings):
    with pytest.raises(InputError, match=f"^{next(iter(settings))}: this cannot go with"):
        prepare(experiment(base).updated(settings), Objects())


def test_shared_noise_needs_secure_aggregation_and_the_sample_level():
    with pytest.raises(InputError, match=r"Set server\.secure_aggregation"):
        prepare(experiment(SHARED | {"server.secure_aggregation": False}), Objects())
    with pytest.raises(InputError, match='needs level = "sample"'):
        experiment(SHARED | {"privacy.level": "local"})
