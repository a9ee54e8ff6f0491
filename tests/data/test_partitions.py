import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.data.partitioning.partitions import PARTITIONS, PartitionOptions, deal

LABELS = np.arange(6000) % 10


def holdings(partition, clients, alpha=0.5, seed=0):
    """Rows of each class at each client: [clients, classes]."""
    rng = np.random.default_rng(seed)
    owners = PARTITIONS[partition](LABELS, PartitionOptions(clients, alpha, 2), rng)
    return np.bincount(owners * 10 + LABELS, minlength=clients * 10).reshape(clients, 10)


def test_iid_sizes_are_equal_and_classes_mixed():
    counts = holdings("iid", 7)
    assert set(counts.sum(1)) == {857, 858}
    assert np.abs(counts - 6000 / 70).max() < 40


def test_shards_give_equal_clients_two_classes():
    counts = holdings("shards", 50)
    assert set(counts.sum(1)) == {120}
    classes = np.count_nonzero(counts, axis=1)
    assert classes.max() == 2
    assert classes.mean() > 1.7


@pytest.mark.parametrize("alpha", [0.01, 0.5, 5])
@pytest.mark.parametrize(("partition", "runs"), [("dirichlet", 40), ("quantity", 400)])
def test_shares_have_the_variance_of_a_dirichlet(partition, runs, alpha):
    counts = np.array([holdings(partition, 8, alpha, seed) for seed in range(runs)])
    shares = counts / 600 if partition == "dirichlet" else counts.sum(2) / 6000
    assert shares.var() == pytest.approx((1 / 8) * (7 / 8) / (8 * alpha + 1), rel=0.1)


def test_quantity_leaves_the_classes_mixed():
    counts = holdings("quantity", 5)
    largest = counts[counts.sum(1).argmax()]
    np.testing.assert_allclose(largest / largest.sum(), 0.1, atol=0.03)


@pytest.mark.parametrize("alpha", [1e-9, 1e-300, 5e-324])
def test_a_vanishing_alpha_gives_each_class_to_one_client_at_random(alpha):
    counts = holdings("dirichlet", 1000, alpha)
    assert counts.max(0).tolist() == [600] * 10
    assert len(set(counts.argmax(0))) > 7


def test_a_huge_alpha_gives_equal_shares():
    assert (holdings("dirichlet", 20, 1e308) == 30).all()


@given(st.integers(1, 200), st.lists(st.integers(0, 50), min_size=1).filter(any), st.integers(0))
def test_dealing_rounds_each_due_down_or_up(count, shares, seed):
    shares = np.array(shares)
    dealt = np.bincount(deal(count, shares, np.random.default_rng(seed)), minlength=len(shares))
    assert np.abs(dealt - count * shares / shares.sum()).max() < 1


def test_dealing_is_unbiased():
    rng = np.random.default_rng(0)
    owners = np.concatenate([deal(2, np.array([1, 6, 0, 2, 1]), rng) for _ in range(3000)])
    np.testing.assert_allclose(np.bincount(owners) / 3000, [0.2, 1.2, 0, 0.4, 0.2], atol=0.03)
