"""A GPU idles while the host launches operations, so their number must not follow the cohort."""

from collections import Counter

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

import fedsim
from tests.devices.test_waits import CASES, wide
from tests.support import datasets

pytestmark = pytest.mark.usefixtures("no_report")


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


def launches(folder, settings, clients):
    """In the second round."""
    base = {"rounds": 3, "device": "cpu", "engine": "batched", "data": {"test_fraction": 0.0}}
    totals = []
    with Counting() as counting:
        fedsim.simulate(
            fedsim.Experiment(**base, client={"batch_size": 12}).updated(settings),
            model=wide,
            clients=datasets([12, 9] * (clients // 2)),
            out=folder / str(clients),
            on_round=lambda _: totals.append(counting.counts.copy()),
            verbose=False,
        )
    return totals[1] - totals[0]


@pytest.mark.parametrize(
    "case", ["mean", "sample", "client", "local", "each", "scaffold", "fedper"]
)
def test_a_rounds_operations_do_not_grow_with_its_cohort(case, tmp_path, monkeypatch):
    monkeypatch.setattr("fedsim.simulation.journal.SECONDS_BETWEEN_SAVES", 1e9)
    few, many = (launches(tmp_path, CASES[case], clients) for clients in (6, 120))
    assert few.total() > 50
    assert (many - few).keys() == ({"normal_"} if case in ("sample", "local") else set())
