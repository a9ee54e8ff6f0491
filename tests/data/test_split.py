from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsim.data.examples import Resident
from fedsim.data.federation import Target
from fedsim.data.partitioning.partitions import PARTITIONS
from fedsim.data.partitioning.split import federate
from fedsim.data.rules import DataRules
from fedsim.data.source import Source
from fedsim.errors import InputError

DEFAULTS = {
    "clients": 10,
    "partition": "iid",
    "alpha": 0.5,
    "shards_per_client": 2,
    "test_fraction": 0.2,
    "validation_fraction": 0.0,
    "seed": 0,
    "device": torch.device("cpu"),
}


def make_source(rows=200, test_rows=0):
    x = torch.rand(rows + test_rows, 2, 3, 3)
    return Source(
        Resident(x, torch.arange(len(x)) % 4), Target.of_classes(tuple("abcd")), test_rows
    )


def divide(source, **settings):
    return federate(source, **DEFAULTS | settings)


def class_counts(data):
    rows = map(data.rows_of, range(data.num_clients))
    return np.array([np.bincount(data.examples.y[own], minlength=4) for own in rows])


@given(
    partition=st.sampled_from(list(PARTITIONS)),
    clients=st.integers(1, 30),
    test_rows=st.sampled_from([0, 1, 25]),
    test_fraction=st.floats(0, 0.99),
    validation_fraction=st.floats(0, 0.99),
    alpha=st.floats(1e-6, 100),
    seed=st.integers(0, 2**32),
)
def test_every_row_is_used_once_and_every_owner_can_train(test_rows, **settings):
    federation = divide(make_source(61, test_rows), **settings)
    parts = [part for part in (federation.train, federation.test, federation.validation) if part]
    assert sorted(np.concatenate([part.rows for part in parts])) == list(range(61 + test_rows))
    for part in parts:
        assert part.num_clients == settings["clients"]
        assert part.sizes.sum() == len(part.rows)
        assert federation.train.sizes[part.sizes > 0].all()
    if test_rows:
        assert sorted(federation.test.rows) == list(range(61, 61 + test_rows))


def test_a_shared_test_set_follows_each_clients_classes():
    federation = divide(make_source(400, 100), partition="dirichlet")
    assert np.abs(class_counts(federation.test) - class_counts(federation.train) / 4).max() < 1


def test_test_rows_of_a_class_that_nobody_holds_are_kept(caplog):
    source = make_source(40, 8)
    source.examples.y[:40] %= 3
    test = divide(source).test
    assert test.examples.y[test.rows[test.offsets[-1] :]].tolist() == [3, 3]
    assert "2 held-out rows" in caplog.text


def test_fractions_are_per_client_and_validation_comes_out_of_training():
    federation = divide(source := make_source(20_000), validation_fraction=0.25)
    for part in federation.test, federation.validation:
        assert part.sizes == pytest.approx([400] * 10, abs=70)
    assert np.array_equal(federation.test.rows, divide(source).test.rows)


def test_held_out_rows_are_a_fair_sample_of_tiny_clients():
    test = divide(make_source(9000), clients=3000, test_fraction=0.1).test
    assert len(test.rows) == pytest.approx(900, rel=0.08)
    assert test.rows.mean() == pytest.approx(4500, rel=0.08)


def test_nothing_held_out(caplog):
    federation = divide(make_source(), test_fraction=0)
    assert federation.test is federation.validation is None
    assert not caplog.records
    assert divide(make_source(), clients=200).test is None
    assert "data.test_fraction = 0.2 holds out no rows" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clients": 201}, "data.clients is 201.*200 rows"),
        ({"clients": 101, "partition": "shards"}, "data.shards_per_client is 202 shards"),
        ({"partition": "dirichelt"}, "Did you mean 'dirichlet'"),
    ],
)
def test_impossible_divisions(settings, message):
    with pytest.raises(InputError, match=message):
        divide(make_source(200, 50), **settings)


def test_normalising_uses_training_rows_alone_and_leaves_the_source():
    source = make_source()
    source.examples.x[:, 1] = source.examples.x[:, 1] * 5 + torch.arange(200)[:, None, None]
    before = source.examples.x.clone()
    train = divide(source, normalize=True, validation_fraction=0.3).train
    std, mean = torch.std_mean(before[train.rows], dim=(0, 2, 3), correction=0, keepdim=True)
    torch.testing.assert_close(train.examples.x, (before - mean) / std)
    assert torch.equal(source.examples.x, before)


def test_normalising_a_constant_channel():
    source = make_source()
    source.examples.x[:, 0] = 0.3
    assert not divide(source, normalize=True).train.examples.x[:, 0].any()


def test_the_parts_share_one_copy_on_the_device():
    federation = divide(make_source(), validation_fraction=0.1, device=torch.device("meta"))
    for part in federation.test, federation.validation:
        assert (
            part.examples.x is federation.train.examples.x
            and part.examples.y is federation.train.examples.y
        )
        assert part.examples.x.is_meta and part.examples.y.is_meta


def test_the_fingerprint_follows_values_and_division():
    source = make_source()

    def changed(**tensors):
        return replace(source, examples=replace(source.examples, **tensors))

    nudged = source.examples.x.clone()
    nudged[123, 1, 2, 0] += 1e-3
    variants = [
        divide(source),
        divide(changed(x=nudged)),
        divide(changed(x=source.examples.x.flatten(1))),
        divide(changed(y=source.examples.y.roll(1))),
        divide(source, seed=1),
        divide(source, clients=11),
        divide(source, validation_fraction=0.1),
        divide(source, normalize=True),
    ]
    assert len({variant.fingerprint for variant in variants}) == len(variants)
    assert divide(changed(x=source.examples.x.clone())).fingerprint == variants[0].fingerprint


def held_places(sizes, seed=0):
    """For each client, the places of its test rows and of its validation rows."""
    owners = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    source = replace(make_source(sum(sizes)), client_names=("a",) * len(sizes), owners=owners)
    found = divide(
        source, partition="natural", validation_fraction=0.25, seed=seed, rules=DataRules.POSITIONAL
    )
    return [
        [
            np.searchsorted(np.flatnonzero(owners == client), part.rows_of(client)).tolist()
            for part in (found.test, found.validation)
        ]
        for client in range(len(sizes))
    ]


@pytest.mark.parametrize("size", [0, 1, 34, 200])
def test_by_position_no_clients_size_changes_what_another_holds_out(size):
    before = held_places([33, 17, 52, 8])
    assert held_places([size, 17, 52, 8])[1:] == before[1:]
    assert held_places([33, 17, 52, size])[:3] == before[:3]


def test_every_place_is_as_likely_to_be_held_out():
    held = [test for test, _ in held_places([10] * 2000)]
    assert np.bincount(np.concatenate(held)) / 2000 == pytest.approx([0.2] * 10, abs=0.03)
    assert len(set(map(tuple, held))) == 45  # every pair of ten
    assert held_places([50]) != held_places([50], seed=1)


def held_inputs(x, **settings):
    source = Source(Resident(x, torch.arange(len(x)) % 4), Target.numbered(4))
    test = divide(source, **{"rules": DataRules.PRIVATE} | settings).test
    return {tuple(row) for row in x[test.rows].tolist()}


def test_a_row_is_held_out_by_its_inputs_and_the_seed_alone():
    x = torch.rand(400, 3)
    held = held_inputs(x)
    assert (
        held == held_inputs(x.flip(0), clients=3, partition="dirichlet") == held_inputs(x.double())
    )
    assert held == held_inputs(x, rules=DataRules.PLAIN) != held_inputs(x, seed=1)
    assert held_inputs(x[100:]) == held & {tuple(row) for row in x[100:].tolist()}


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_rows_as_regular_as_can_be_are_held_out_fairly_and_independently(dtype):
    x = torch.cartesian_prod(*[torch.arange(2)] * 12).to(dtype)
    held = held_inputs(x, test_fraction=0.5)
    is_held = np.array([tuple(row) in held for row in x.tolist()])
    assert is_held.mean() == pytest.approx(0.5, abs=0.03)
    for column in range(12):  # against the row that differs in just that column
        assert np.mean(is_held == is_held[np.arange(4096) ^ 2**column]) == pytest.approx(
            0.5, abs=0.04
        )


def test_repeats_stay_together_under_privacy_alone_and_the_run_says_so(caplog):
    x = torch.arange(10.0).repeat(50)[:, None]
    assert len(held_inputs(x, rules=DataRules.PLAIN)) == 10 and not caplog.records
    assert len(held_inputs(x, test_fraction=0.5)) < 10
    assert "500 rows have only 10 different inputs" in caplog.text


def test_under_privacy_no_row_is_spared_so_none_may_be_left():
    with pytest.raises(InputError, match="every row is held out"):
        held_inputs(torch.ones(20, 1), test_fraction=0.999)
