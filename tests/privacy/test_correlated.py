"""Correlated noise and the minimum separation, against dense matrices and the exact Gaussian."""

import json
import math
from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg
from scipy import linalg, optimize, stats

import fedsim
from fedsim.privacy.accounting.toeplitz import Participation, Toeplitz
from fedsim.privacy.correlated import MinSeparationSampler
from fedsim.simulation.journal import Journal
from tests.privacy.test_mechanisms import Silent, set_up, steps_of
from tests.support import CLASSES, datasets, small_mlp

pytestmark = pytest.mark.usefixtures("no_report")

PUBLISHED = Toeplitz(
    (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778),
    (0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734),
)
CORRELATED = {"level": "client", "noise": "correlated"}


def matrix(noise, rounds):
    c = [1, *(np.dot(noise.omega, np.power(noise.theta, t)) for t in range(rounds - 1))]
    return np.tril(linalg.toeplitz(c))


def exact_epsilon(mu, delta=1e-5):
    def excess(e):
        return (
            stats.norm.cdf(mu / 2 - e / mu) - math.exp(e) * stats.norm.cdf(-mu / 2 - e / mu) - delta
        )

    return optimize.brentq(excess, 0, 200)


def test_reference_sensitivities():
    assert PUBLISHED.sensitivity(100, Participation(50, 2)) ** 2 / 2 == pytest.approx(3.17226586)
    assert PUBLISHED.sensitivity(200, Participation(20, 10)) == pytest.approx(9.489194404)


@pytest.mark.parametrize(("apart", "turns"), [(1, 3), (3, 2), (3, None), (4, 5), (20, None)])
@pytest.mark.parametrize("noise", [PUBLISHED, Toeplitz((1.0, 0.0), (0.4, 0.6)), Toeplitz()])
def test_no_allowed_pattern_of_turns_moves_the_release_further(noise, apart, turns):
    columns = matrix(noise, 11).T
    patterns = (p for k in range(1, (turns or 4) + 1) for p in combinations(range(11), k))
    allowed = (p for p in patterns if all(b - a >= apart for a, b in pairwise(p)))
    worst = max(np.linalg.norm(columns[list(p)].sum(axis=0)) for p in allowed)
    assert noise.sensitivity(11, Participation(apart, turns)) == pytest.approx(worst)


@pytest.mark.parametrize("values", [((1.1,), (0.5,)), ((0.5, 0.5), (0.7, 0.7)), ((0.5,), (-0.1,))])
def test_coefficients_that_rise_or_are_negative_are_refused(values):
    with pytest.raises(ValueError, match="never rises"):
        Toeplitz(*values)


@pytest.mark.parametrize(("rounds", "apart", "loss"), [(200, 20, 10.58), (1000, 100, 12.19)])
def test_the_fit_reaches_the_reference_error(rounds, apart, loss):
    noise = Toeplitz.fitted(rounds, Participation(apart))
    held = np.linalg.inv(matrix(noise, rounds)).cumsum(axis=0)
    error = math.sqrt(np.square(held).sum(axis=1).mean())
    assert noise.sensitivity(rounds, Participation(apart)) * error == pytest.approx(loss, rel=0.002)


@pytest.mark.parametrize(("apart", "turns"), [(4, None), (2, 8), (1, 3)])
def test_the_sampler_keeps_the_separation_and_the_limit_from_any_round_on(apart, turns):
    def make():
        return MinSeparationSampler(0, 21, 5, Participation(apart, turns))

    sampler = make()
    cohorts = [sampler.draw(round).clients for round in range(1, 31)]
    for client in range(21):
        own = [round for round, cohort in enumerate(cohorts) if client in cohort]
        assert np.diff(own).min() >= apart
        assert len(own) <= (turns or 30)
    assert {len(cohort) for cohort in cohorts[: 8 if turns else 30]} == {5}
    assert make().draw(9).clients == sampler.draw(9).clients == cohorts[8]


@pytest.mark.parametrize("secure", [False, True])
def test_the_noise_is_white_once_it_is_multiplied_by_the_accounted_matrix(secure):
    privacy = CORRELATED | {"noise_multiplier": 1.5, "clip": 0.4, "secure": secure}
    settings = {"rounds": 8, "server.clients_per_round": 2}
    setup = set_up(privacy, Silent, datasets([5] * 8), "batched", settings)
    sums = 2 * torch.stack(list(steps_of(setup, 8))).numpy()
    assert np.corrcoef(sums)[0, 1] < -0.2
    white = matrix(setup.privacy.noise, 8) @ sums / (1.5 * 0.4)
    np.testing.assert_allclose(np.cov(white), np.eye(8), atol=0.06)


def run(out, rounds, privacy, **others):
    settings = {
        "rounds": rounds,
        "server.clients_per_round": 2,
        "privacy": privacy,
        "device": "cpu",
    }
    experiment = fedsim.Experiment(data={"num_classes": CLASSES}).updated(settings)
    objects = {"model": small_mlp, "clients": datasets([9] * 8), "resume": True, "verbose": False}
    return fedsim.simulate(experiment, out=out, **objects, **others)


@pytest.mark.parametrize("noise", ["correlated", "independent"])
def test_the_ledger_is_enough_to_work_out_the_calibrated_epsilon(noise, tmp_path):
    privacy = {"level": "client", "noise": noise, "min_separation": 3, "epsilon": 2.0}
    summary = run(tmp_path, 10, privacy).summary
    header = json.loads((tmp_path / "ledger.jsonl").read_text().splitlines()[0])
    assert (bool(header["omega"]), header["separation"]) == (noise == "correlated", 3)
    moved = matrix(Toeplitz(header["theta"], header["omega"]), 10)[:, ::3].sum(axis=1)
    exact = exact_epsilon(np.linalg.norm(moved) / header["noise_multipliers"][0])
    assert 1.98 <= exact <= summary["epsilon"] <= 2
    assert "at least 3 rounds apart" in summary["privacy"]["guarantee"]["Assumes"]


def test_a_strategy_may_not_bring_turns_nearer_by_skipping_rounds(tmp_path):
    class Resting(FedAvg):
        def configure_train(self, server_round, *others):
            return super().configure_train(server_round, *others) if server_round == 1 else []

    with pytest.raises(RuntimeError, match="every round counts"):
        run(tmp_path, 5, CORRELATED | {"noise_multiplier": 5.0}, strategy=Resting)


def stopping_at(number):
    def stop(round):
        if round.number == number:
            raise KeyboardInterrupt

    return stop


def test_a_resumed_run_is_the_unbroken_one_and_more_rounds_keep_its_noise(tmp_path):
    privacy = CORRELATED | {"epsilon": 2.0}
    whole = run(tmp_path / "whole", 8, privacy)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "cut", 8, privacy, on_round=stopping_at(3))
    resumed = run(tmp_path / "cut", 8, privacy)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)

    longer = run(tmp_path / "cut", 40, privacy | {"epsilon": 3.0}).summary
    header = json.loads((tmp_path / "whole/ledger.jsonl").read_text().splitlines()[0])
    moved = matrix(Toeplitz(header["theta"], header["omega"]), 40)[:, ::4].sum(axis=1)
    mus = np.sqrt(np.square(moved).cumsum()) / header["noise_multipliers"][0]
    assert longer["status"] == "budget spent"
    assert longer["epsilon"] == pytest.approx(exact_epsilon(mus[longer["rounds"] - 1]), rel=1e-3)
    assert longer["epsilon"] <= 3 < exact_epsilon(mus[longer["rounds"]])


def test_a_secure_round_that_was_released_but_not_committed_is_not_noised_again(
    tmp_path, monkeypatch
):
    privacy, models = CORRELATED | {"noise_multiplier": 1.0, "secure": True}, []

    class Watching:
        def on_round_end(self, context):
            models.append(context.model[0].weight.clone())

    def commit(self, progress, *rows, usual=Journal.commit):
        if len(models) == 3:
            raise KeyboardInterrupt
        usual(self, progress, *rows)

    monkeypatch.setattr(Journal, "commit", commit)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, 4, privacy, callbacks=[Watching()])
    older = (checkpoint := tmp_path / "checkpoint/state.safetensors").read_bytes()
    run(tmp_path, 4, privacy, callbacks=[Watching()])
    assert [a.equal(b) for a, b in pairwise(models)] == [False, False, True, False]

    checkpoint.write_bytes(older)
    with pytest.raises(ValueError, match="released twice"):
        run(tmp_path, 4, privacy, callbacks=[Watching()])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"level": "sample"}, 'need level = "client"'),
        ({"level": "local", "noise": "independent", "min_separation": 2}, 'need level = "client"'),
        ({"clip": "adaptive"}, "a fixed clip"),
        ({"min_separation": 5}, "only if it is 4 or less"),
        ({"max_participations": 2}, "need 3 turns or more"),
    ],
)
def test_refusals(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run(tmp_path, 10, CORRELATED | {"epsilon": 1.0} | changes)
