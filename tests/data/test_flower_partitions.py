import sys

import numpy as np
import pytest

from fedsim.errors import InputError
from tests.data.loading import load, own_rows

pytest.importorskip("flwr_datasets")

CODE = """
import numpy as np
from flwr_datasets.partitioner import *

class Overlapping(IidPartitioner):
    def load_partition(self, client):
        return self.dataset.select(np.argsort(self.dataset[:]["row"])[10 * client :][:15])

def make(num_partitions, seed):
    return {result}
"""


@pytest.fixture
def divide(tmp_path):
    def divide(result, source="digits", **settings):
        (tmp_path / "own.py").write_text(CODE.format(result=result))
        return load(
            source, partition=f"{tmp_path}/own.py:make", test_fraction=0.0, **settings
        ).train

    return divide


def test_the_partitioner_sees_each_rows_own_label(divide, caplog):
    result = "PathologicalPartitioner(num_partitions, 'label', 2, 'deterministic', seed=seed)"
    train = divide(result)
    classes = [set(own_rows(train, client)[1].tolist()) for client in range(10)]
    assert classes == [{client, (client + 1) % 10} for client in range(10)]
    assert sorted(train.rows) == list(range(1797))
    assert not caplog.records


def test_the_seed_decides_and_rows_are_shuffled_first(divide):
    first, again, other = (divide("IidPartitioner(4)", seed=seed).rows for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_sources_own_clients_can_be_grouped(divide):
    train = divide("GroupedNaturalIdPartitioner('client', 10)", "synthetic", synthetic={"rows": 4})
    assert train.sizes.tolist() == [40] * 3
    assert len(set(train.rows_of(0) // 4)) == 10


def test_rows_left_out_or_doubled_are_reported_and_nobody_shares_a_row(divide, caplog):
    train = divide("Overlapping(2)")
    assert [train.rows_of(c).tolist() for c in (0, 1)] == [[*range(15)], [*range(15, 25)]]
    assert len(train.rows) == 25
    assert "1,772 of 1,797 rows to no client" in caplog.text
    assert "5 of 1,797 rows more than once" in caplog.text


def test_mistakes(divide, monkeypatch):
    with pytest.raises(InputError, match="it returned a list"):
        divide("[]")
    with pytest.raises(InputError, match="columns that it can use are row, label"):
        divide("DirichletPartitioner(3, 'digit', 0.5)")
    monkeypatch.setitem(sys.modules, "flwr_datasets", None)
    with pytest.raises(InputError, match="pip install flwr-datasets"):
        divide("IidPartitioner(4)")
