"""How often the host needs a value from the device in a round. On a GPU, each is a wait."""

import torch
from torch.overrides import TorchFunctionMode

from fedsim.cohort.task import Task
from fedsim.learning.state import ModelState
from tests.server.rig import Rig


class Reads(TorchFunctionMode):
    NAMES = frozenset(
        ("item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__")
    )

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in self.NAMES or func is torch.nn.functional.cross_entropy:
            self.seen.append(name)
        return func(*args, **(kwargs or {}))


def reads_after_the_first_step(sizes):
    rig = Rig(sizes=sizes)
    with Reads() as reads:
        task = Task(0, 1, ModelState.of(rig.model), rig.recipe)
        (reply,) = rig.grid.work(task, list(range(len(sizes))))
    assert len(reply.clients) == len(sizes)
    return reads.seen[reads.seen.index("cross_entropy") :]


def test_a_round_of_one_chunk_reads_only_its_result_however_many_clients_and_steps():
    few, many = reads_after_the_first_step([8] * 2), reads_after_the_first_step([20] * 30)
    assert few[:2] == ["cross_entropy"] * 2 and many[:5] == ["cross_entropy"] * 5
    assert few[2:] == many[5:]
    assert 0 < len(few[2:]) <= 4
