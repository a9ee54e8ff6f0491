import tracemalloc

import numpy as np
import pytest
import torch
from scipy.stats import kstest
from sklearn.linear_model import LogisticRegression

from fedsim.data.federation import Runs
from fedsim.data.partitioning import split
from fedsim.errors import InputError
from tests.data.loading import load, own_rows


@pytest.fixture(scope="module")
def large():
    return load("synthetic", clients=5000, validation_fraction=0.1)


def test_inputs_follow_the_papers_distribution():
    settings = {"beta": 3.0, "rows": 50}
    train = load("synthetic", clients=1000, synthetic=settings, test_fraction=0.0).train
    x = train.examples.x.view(1000, 50, 60)
    np.testing.assert_allclose(x.var(dim=1).mean(dim=0), np.arange(1, 61) ** -1.2, rtol=0.03)
    noise = (x[:, 1::2, 0] - x[:, ::2, 0]).flatten() / 2**0.5
    assert kstest(noise, "norm").pvalue > 0.001
    centres = x.mean(dim=1)
    assert centres.var(dim=1).mean() == pytest.approx(1, rel=0.03)
    assert centres.mean(dim=1).std() == pytest.approx(3, rel=0.1)


def test_each_client_has_a_linear_rule_of_its_own():
    train = load("synthetic", synthetic={"beta": 0.0, "rows": 200}, test_fraction=0.0).train
    mixed = [rows for c in range(30) if (rows := own_rows(train, c))[1].bincount().max() < 150]
    rule = LogisticRegression(C=1e6, max_iter=2000).fit(*mixed[0])
    assert rule.score(*mixed[0]) == 1
    assert np.mean([rule.score(*rows) for rows in mixed[1:]]) < 0.4


def test_sizes_follow_the_papers_distribution():
    sizes = load("synthetic", clients=100_000, test_fraction=0.0).train.sizes
    np.testing.assert_allclose(np.quantile(sizes - 50, [0.5, 0.8413]), np.exp([4, 6]), rtol=0.04)
    assert (sizes.min(), sizes.max()) == (50, 10_000)


def test_a_clients_rows_depend_only_on_the_seed_and_its_number():
    held, made = (load("synthetic", clients=n, test_fraction=0.0).train for n in (30, 5000))
    for client in 29, 0, 7:
        torch.testing.assert_close(own_rows(made, client), own_rows(held, client), atol=0, rtol=0)
    rows = torch.tensor([made.rows_of(c)[k] for c, k in [(7, 3), (2, 49), (7, 0), (29, 5)]])
    expected = held.batch(rows.view(2, 2), (0, 0, 0))
    for _ in range(2):  # made, then kept
        torch.testing.assert_close(made.batch(rows.view(2, 2), (0, 0, 0)), expected, atol=0, rtol=0)
    assert not torch.equal(load("synthetic", seed=1).train.sample(5)[0], held.sample(5)[0])


def test_the_splits_share_no_row_and_score_one_sample_of_clients(large):
    parts = large.train, large.validation, large.test
    scored = np.flatnonzero(large.test.sizes)
    assert len(scored) == large.scored_clients == 1000 and scored.max() > 4900
    assert np.array_equal(np.flatnonzero(large.validation.sizes), scored)
    whole = load("synthetic", clients=5000, test_fraction=0.0).train
    for client in scored[:50]:
        rows = [part.rows_of(client) for part in parts]
        assert np.array_equal(np.concatenate(rows), whole.rows_of(client))
        assert len(rows[2]) == pytest.approx(0.2 * whole.sizes[client], abs=1)


def test_runs_read_like_an_array():
    runs, rows = (
        Runs(np.array([4, 9, 9, 20]), np.array([0, 2, 2, 5, 5])),
        np.array([4, 5, 9, 10, 11]),
    )
    for places in (
        slice(None),
        slice(1, 99),
        slice(2, 4),
        slice(5, 5),
        slice(-2, None),
        np.array([[4, 0], [2, 1]]),
    ):
        assert np.array_equal(runs[places], rows[places])
    assert np.array_equal(runs, rows)


def test_a_million_clients_take_memory_by_client_not_by_row(caplog):
    caplog.set_level("INFO")
    tracemalloc.start()
    train = load("synthetic", clients=1_000_000).train
    x, _ = own_rows(train, 999_999)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(train.rows) > 250_000_000 and peak < 100_000_000
    assert len(x) == train.sizes[-1]
    assert "a sample of 1,000 of the 1,000,000 clients" in caplog.text


def test_the_fingerprint_follows_the_settings(large):
    base = {"clients": 5000, "validation_fraction": 0.1}
    changes = [{}, {"seed": 1}, {"synthetic": {"beta": 2.0}}, {"validation_fraction": 0.2}]
    prints = [load("synthetic", **base | change).fingerprint for change in changes]
    assert len(set(prints)) == 4 and prints[0] == large.fingerprint


@pytest.mark.parametrize("setting", [{"partition": "iid"}, {"normalize": True}])
def test_what_needs_all_rows_is_refused(setting):
    with pytest.raises(InputError, match="made on demand"):
        load("synthetic", clients=5000, **setting)


def test_any_large_population_is_scored_by_a_sample(monkeypatch):
    whole = load("digits", clients=100)
    monkeypatch.setattr(split, "SCORED_CLIENTS", 10)
    capped = load("digits", clients=100)
    assert np.array_equal(capped.train.rows, whole.train.rows)
    assert len(scored := np.flatnonzero(capped.test.sizes)) == capped.scored_clients == 10
    assert all(np.array_equal(capped.test.rows_of(c), whole.test.rows_of(c)) for c in scored)
