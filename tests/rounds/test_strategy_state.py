import json
import random
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord
from flwr.serverapp.strategy import FedAvg, FedAvgM

from fedsim.rounds.strategy_state import CannotRestore, SavedStrategy


class Hoarder(FedAvg):
    def __init__(self):
        super().__init__()
        self.inner, self.seen, self.recent = FedAvgM(), defaultdict(list), deque(maxlen=2)
        self.generators = [np.random.default_rng(0), random.Random(0)]
        self.weight = torch.zeros(2, requires_grad=True)
        self.optimizer = torch.optim.Adam([self.weight], lr=0.1)

    def advance(self):
        self.weight.grad = torch.tensor([g.random() for g in self.generators])
        self.optimizer.step()
        self.recent.append(np.float32(self.weight.sum().item()))
        self.seen[1, 2].append({b"x", float("inf")})
        self.inner.current_arrays = ArrayRecord({"w": Array(self.weight)})
        return self.weight.tolist(), list(self.recent), dict(self.seen)


def through_json(strategy):
    state = SavedStrategy.of(strategy).state_dict()
    return SavedStrategy.from_state_dict(state | {"tree": json.loads(json.dumps(state["tree"]))})


def test_a_restored_strategy_carries_on_as_the_original():
    original, restored = Hoarder(), Hoarder()
    original.advance(), original.advance()
    saved, weight = through_json(original), original.weight.tolist()
    expected = original.advance()
    saved.restore(restored)
    assert restored.inner.current_arrays["w"].numpy().tolist() == weight
    assert restored.advance() == expected


def test_what_cannot_be_saved_is_named_and_never_guessed():
    strategy = FedAvg()
    strategy.cursor = iter(range(3))
    with pytest.raises(CannotRestore, match=r"strategy\.cursor"):
        through_json(strategy).restore(FedAvg())


def test_an_object_that_a_new_strategy_lacks_is_named():
    strategy = FedAvg()
    strategy.late = torch.nn.Linear(1, 1)
    with pytest.raises(CannotRestore, match=r"strategy\.late"):
        through_json(strategy).restore(FedAvg())
