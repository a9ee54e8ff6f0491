"""An old experiment file gives the model that it gave."""

import hashlib

import pytest

import fedsim
from tests.released.cases import SEEDED, assert_same, experiment, recorded, result

# Each random stream's purpose, under a case that draws from it. Those that hold out rows are not
# promised to new runs: test_stored.py holds them for the runs that began with them.
STREAMS = {
    "iid": ["initial weights", "partition", "deal test set", "cohort", "batches"],
    "flower partitioner": ["data.partition", "partitioner", "partitioner's seed"],
    "synthetic": ["synthetic", "synthetic sizes"],
    "function": ["data.source", "data.test", "data.validation"],
    "streams": ["read client", "read test set", "read validation set"],
    "lazy": ["survey"],
    "faults": ["drop", "hostile"],
    "own code": [
        *("model", "method", "strategy", "globals", "score"),
        *("on_fit_begin", "on_round_begin", "on_round_end", "on_fit_end"),
    ],
    "microbatches": ["poisson batches", "slots", "noise"],
    "client": ["secret cohort", "count noise"],
}


@pytest.fixture
def purposes(monkeypatch):
    """A stream is keyed by the SHAKE-128 of "SEED PURPOSE ROUND CLIENT"."""
    seen, shake = set(), hashlib.shake_128

    def noting(key):
        seen.add(" ".join(key.decode().split(" ")[1:-2]))
        return shake(key)

    monkeypatch.setattr(hashlib, "shake_128", noting)
    return seen


@pytest.mark.parametrize("name", SEEDED)
def test_the_same_streams_give_the_same_result(name, purposes, no_report):
    if name == "flower partitioner":
        pytest.importorskip("flwr_datasets")
    run = fedsim.simulate(experiment(SEEDED[name]), verbose=False)
    assert set(STREAMS.get(name, ())) - purposes == set()
    assert_same(result(run), recorded("seeded")[name])
