"""What a client is asked to do in a round."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from fedsim.learning.state import ModelState


@dataclass(frozen=True)
class Sgd:
    """The settings of `torch.optim.SGD`. Its momentum starts afresh in every round."""

    lr: float
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def build(self, parameters: Iterable[Tensor]) -> torch.optim.SGD:
        return torch.optim.SGD(parameters, **asdict(self))


@dataclass(frozen=True)
class Recipe:
    """How a client trains: for `steps` batches if that is set, else for `epochs`."""

    optimizer: Sgd
    batch_size: int
    epochs: int = 1
    steps: int | None = None
    proximal_mu: float = 0.0  # adds mu/2 times the squared distance from the round's start


@dataclass(frozen=True)
class Task:
    seed: int
    round: int
    start: ModelState
    recipe: Recipe
