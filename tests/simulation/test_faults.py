import json

import pytest
import torch
from torch.utils.data import TensorDataset

from tests.support import CLASSES, datasets, small_mlp

DOUBLE = {"model": lambda: small_mlp().double()}


def test_dropouts_are_binomial_quiet_and_not_failures(quick, caplog):
    rounds = quick({"faults.dropout": 0.3, "rounds": 40}, clients=datasets([3] * 50)).rounds
    assert (rounds.clients + rounds.dropped == 50).all()
    assert rounds.dropped.mean() == pytest.approx(15, abs=1.6)  # three standard errors
    assert 2 < rounds.dropped.std() < 4.5
    assert not rounds.failed.any()
    assert not caplog.records


def test_a_round_that_everyone_misses_leaves_the_model_alone(quick):
    rounds = quick({"faults.dropout": 0.95, "rounds": 20}).rounds
    assert 5 < (rounds.clients == 0).sum() < 20
    assert ((rounds.pseudo_gradient_norm == 0) == (rounds.clients == 0)).all()


@pytest.mark.parametrize("level", ["sample", "local"])
def test_a_client_that_drops_out_is_not_charged(quick, level):
    run = quick({"faults.dropout": 0.5, "privacy": {"level": level, "noise_multiplier": 1.0}})
    entries = map(json.loads, (run.path / "ledger.jsonl").read_text().splitlines()[1:])
    assert [len(entry["accounts"]) for entry in entries] == (5 - run.rounds.dropped).tolist()
    assert run.rounds.dropped.any()


def test_a_dropout_changes_no_divisor_at_the_client_level(quick):
    privacy = {"level": "client", "noise_multiplier": 0.0, "clip": 1e-3}
    settings = {"faults.dropout": 0.5, "privacy": privacy, "data.test_fraction": 0.0}
    rounds = quick(settings, clients=datasets([4]) * 8, **DOUBLE).rounds
    assert rounds.pseudo_gradient_norm.tolist() == pytest.approx(rounds.clients * 1e-3 / 8)
    assert rounds.clients.nunique() > 1


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("strategy", ["FedAvg", {"name": "FedTrimmedAvg", "beta": 0.0}])
def test_scaled_updates(quick, engine, strategy):
    settings = {"rounds": 1, "engine": engine, "server.strategy": strategy}
    settings |= {"data.test_fraction": 0.0}
    arguments = {"clients": datasets([4]) * 5, **DOUBLE}
    honest = quick(settings, out="honest", **arguments)
    run = quick(settings | {"faults": {"hostile": 0.4, "scale": 6.0}}, **arguments)
    assert run.clients.hostile.sum() == 2
    ratio = run.rounds.pseudo_gradient_norm[0] / honest.rounds.pseudo_gradient_norm[0]
    assert ratio == pytest.approx((3 + 2 * 6) / 5)


def test_a_scaled_update_is_still_clipped(quick):
    privacy = {"level": "client", "noise_multiplier": 0.0, "clip": 0.5}
    settings = {"faults": {"hostile": 1.0, "scale": 1e3}, "privacy": privacy, "engine": "batched"}
    rounds = quick(settings | {"rounds": 1}, clients=datasets([4])).rounds
    assert rounds.pseudo_gradient_norm[0] == pytest.approx(0.5, rel=1e-4)


def test_flipped_labels(quick):
    clients, settings = datasets([12] * 5), {"data.test_fraction": 0.0}
    run = quick(settings | {"faults": {"hostile": 0.4, "attack": "flip"}}, clients=clients)
    flipped = [
        TensorDataset(data.tensors[0], CLASSES - 1 - data.tensors[1]) if hostile else data
        for data, hostile in zip(clients, run.clients.hostile, strict=True)
    ]
    expected = quick(settings, out="by-hand", clients=flipped).state_dict()
    torch.testing.assert_close(run.state_dict(), expected, atol=0, rtol=0)


def test_a_share_that_comes_to_nobody_is_refused(quick):
    with pytest.raises(ValueError, match=r"faults\.hostile: 0\.01 of the clients is none"):
        quick({"faults.hostile": 0.01})
