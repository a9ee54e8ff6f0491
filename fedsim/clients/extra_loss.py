"""A client method's extra loss, and the features that it sees, for either engine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.clients.task import StackedLoss
from fedsim.inputs import Inputs, cloned, first_input
from fedsim.learning.batches import Criterion, example_losses
from fedsim.learning.state import Weights
from fedsim.learning.stepper import evaluating
from fedsim.vmap import program
from fedsim.vmap.rules import RULES, USER_RULES


class Batch(NamedTuple):
    """What an extra loss is given: one client's rows in one step."""

    prediction: Tensor
    y: Tensor
    features: Tensor
    others: tuple[Tensor, ...]  # the same features under each of the frozen models
    constants: Weights


@contextmanager
def recording(
    model: nn.Module, layer: str, keep: Callable[[Tensor], Tensor] = lambda tensor: tensor
) -> Iterator[Callable[[], Tensor]]:
    """Gives a function that takes the input of that layer's last call."""
    seen: list[Tensor] = []

    def record(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        seen[:] = [keep(inputs[0])]

    def take() -> Tensor:
        if not seen:
            raise ValueError(f"the model did not call its layer {layer!r}, so it has no features")
        return seen.pop()

    with model.get_submodule(layer).register_forward_pre_hook(record):
        yield take


def as_constants(weights: Weights) -> Weights:
    """Layer rules know a Parameter for one that all copies share."""
    return {name: nn.Parameter(value, requires_grad=False) for name, value in weights.items()}


@contextmanager
def with_extra_loss(
    extra: StackedLoss, client: int, model: nn.Module, criterion: Criterion
) -> Iterator[Criterion]:
    """For one client: a criterion that adds it, on the model's latest batch."""
    others: list[Tensor] = []

    @torch.no_grad()
    def run_others(_: nn.Module, inputs: tuple[Inputs]) -> None:
        others.clear()
        for shared, own in extra.models:
            with evaluating(model), program.reparametrized(model, shared | own.of(client)):
                model.forward(cloned(inputs[0]))  # which passes this hook by
            others.append(features())

    def both(prediction: Tensor, y: Tensor) -> Tensor:
        batch = prediction, y, features(), tuple(others), extra.constants.of(client)
        return _with_gradient_of(example_losses(criterion, prediction, y), _losses(extra, *batch))

    with recording(model, extra.layer) as features, model.register_forward_pre_hook(run_others):
        yield both


class ChunkLoss:
    """For a chunk of clients, of which the first few are still training."""

    def __init__(self, extra: StackedLoss, chunk: Sequence[int], model: nn.Module) -> None:
        self._extra, self._model = extra, model
        self._models = [(as_constants(shared), own.among(chunk)) for shared, own in extra.models]
        self._constants = extra.constants.among(chunk)

    def add_to(
        self, forward: Callable[[], tuple[Tensor, Tensor]], x: Inputs, y: Tensor, sizes: np.ndarray
    ) -> Tensor:
        """`forward` runs the models that train, and gives their predictions and losses."""
        count, model, others = len(first_input(x)), self._model, []
        with recording(model, self._extra.layer, partial(program.stack_of, count=count)) as take:
            for shared, own in self._models:
                stacks = {name: stack[:count] for name, stack in own.items()}
                with torch.no_grad(), evaluating(model), program.reparametrized(model, {**shared}):
                    program.forward(model, stacks, {}, cloned(x), {**RULES, **USER_RULES})
                others.append(take())
            prediction, losses = forward()
            by_row = prediction, y, take(), tuple(others)
        constants = {name: stack[:count] for name, stack in self._constants.items()}
        extra = program.unpadded_losses(partial(_losses, self._extra), by_row, (constants,), sizes)
        return _with_gradient_of(losses, extra)


def _losses(extra: StackedLoss, *fields: Any) -> Tensor:
    batch = Batch(*fields)
    losses = extra.function(batch)
    if not isinstance(losses, Tensor) or losses.shape not in ((), batch.y.shape[:1]):
        raise ValueError("an extra loss should give a tensor with one value, or one for each row")
    return losses.expand(len(batch.y))


def _with_gradient_of(losses: Tensor, extra: Tensor) -> Tensor:
    """The value stays the plain loss, so that methods' curves can be compared."""
    return losses + (extra - extra.detach())
