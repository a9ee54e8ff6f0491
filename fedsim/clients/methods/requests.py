"""From methods' `Training`s to an engine's task: what is checked, and what clients can share."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.clients.methods.method import ExtraLoss, Training, layer_of, require_shapes
from fedsim.clients.task import PerClient, Recipe, StackedLoss, Task
from fedsim.data.federation import ClientData
from fedsim.errors import suggestion
from fedsim.learning.state import ModelState, Weights, trainable
from fedsim.tensors import sent


@dataclass(frozen=True, eq=False)
class Request:
    ids: list[int]
    stacked: int  # how many clients' tensors are stacked; 0 for one client's, which are not
    training: Training


def joined(owners: Sequence[Any], values: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """`[clients, ...]`, from each owner's value: a stack, or one that its clients share."""
    if all(value is values[0] for value in values) and values[0].shape == shape:
        return values[0].detach().expand(sum(len(owner.ids) for owner in owners), *shape)
    if not owners[0].stacked:
        return torch.stack([value.detach() for value in values])
    pairs = zip(owners, values, strict=True)
    stacks = [value.detach().expand(owner.stacked, *shape) for owner, value in pairs]
    return stacks[0] if len(stacks) == 1 else torch.cat(stacks)


class Requests:
    """For one model, one round's task and the clients' data."""

    def __init__(self, model: nn.Module, data: ClientData, task: Task) -> None:
        self._model, self._data, self._task = model, data, task
        self._parameters: Weights = dict(trainable(model))
        self.shapes: Weights = self._parameters | dict(model.named_buffers())

    def kind(self, request: Request) -> object:
        """Requests of one kind can share a task. Raises if this one makes no sense."""
        asked, count = request.training, request.stacked
        if not isinstance(asked, Training):
            raise TypeError(f"a method must yield a Training, not a {type(asked).__name__}")
        require_shapes("start", asked.start, self.shapes, count)
        correction = asked.correction or {}
        named = {name: p for name, p in self._parameters.items() if name in correction}
        require_shapes("correction", correction, named, count)
        if asked.centre is not None:
            buffers = self.shapes.keys() - self._parameters.keys()
            centre = {name: value for name, value in asked.centre.items() if name not in buffers}
            require_shapes("centre", centre, self._parameters, count)
        if (weights := asked.sample_weights) is not None:
            if count:
                raise ValueError("sample_weights are one client's. Write fit, not fit_cohort")
            if weights.shape != ((rows := int(self._data.sizes[request.ids[0]])),):
                raise ValueError(f"sample_weights has shape {tuple(weights.shape)}, not ({rows},)")
        scales_of(request)
        loss = asked.extra_loss and self._kind_of_loss(asked.extra_loss, count)
        recipe = self.recipe(asked)
        length, pulls = (recipe.epochs, recipe.steps), (recipe.proximal_mu, recipe.decay)
        names = frozenset(correction), frozenset(self.frozen(asked))
        return length, pulls, names, recipe.same_batch, asked.lr, loss

    def _kind_of_loss(self, loss: ExtraLoss, count: int) -> object:
        if not isinstance(loss, ExtraLoss):
            raise TypeError(f"extra_loss should be an ExtraLoss, not a {type(loss).__name__}")
        for weights in loss.models:
            require_shapes("each of an extra loss's models", weights, self.shapes, count)
        for name, value in loss.constants.items():
            if not torch.is_tensor(value) or (count and value.shape[:1] != (count,)):
                stacked = f" with a leading axis of {count} clients" * bool(count)
                raise ValueError(f"constants[{name!r}] should be a tensor{stacked}")
        shapes = tuple((name, value.shape[bool(count) :]) for name, value in loss.constants.items())
        return loss.function, layer_of(self._model, loss.layer), len(loss.models), shapes

    def recipe(self, asked: Training) -> Recipe:
        recipe = self._task.recipe
        if asked.steps is not None:
            if not (isinstance(asked.steps, Integral) and asked.steps >= 1) or asked.epochs:
                raise ValueError(f"steps should be 1 or more, with no epochs, not {asked.steps!r}")
            recipe = replace(recipe, steps=int(asked.steps))
        elif asked.epochs:
            recipe = replace(recipe, epochs=asked.epochs, steps=None)
        if not (isinstance(asked.pull, Real) and 0 <= asked.pull < math.inf):
            raise ValueError(f"pull should be a number, 0 or more, not {asked.pull!r}")
        # Towards the start, a pull is the proximal term. Else it is a decay and a correction.
        is_to_start = asked.centre is None or asked.centre is asked.start
        return replace(
            recipe.with_lr(asked.lr),
            proximal_mu=recipe.proximal_mu + asked.pull * is_to_start,
            decay=asked.pull * (not is_to_start),
            frozen=frozenset(self.frozen(asked) & self._parameters.keys()),
            same_batch=bool(asked.same_batch),
        )

    def frozen(self, asked: Training) -> set[str]:
        """The names of weights, buffers included."""
        found: set[str] = set()
        for name in [asked.frozen] if isinstance(asked.frozen, str) else asked.frozen:
            inside = (own for own in self.shapes if own.startswith(f"{name}."))
            if not (matches := {name} if name in self.shapes else set(inside)):
                hint = suggestion(str(name), self.shapes).rstrip(".")
                raise ValueError(f"frozen: {name!r} matches no weight that trains. {hint}")
            found |= matches
        if found >= self._parameters.keys():
            raise ValueError("frozen leaves nothing to train")
        return found

    def task(self, requests: list[Request]) -> Task:
        """They are of one kind."""
        asked = [request.training for request in requests]
        ids = [id for request in requests for id in request.ids]
        places, recipe = dict(zip(ids, range(len(ids)), strict=True)), self.recipe(asked[0])

        def stacks(entries: Sequence[Weights], shapes: Mapping[str, Any]) -> PerClient:
            found = {n: joined(requests, [e[n] for e in entries], s) for n, s in shapes.items()}
            return PerClient(places, found)

        def apart(entries: Sequence[Weights]) -> tuple[Weights, PerClient]:
            """What every client passed on untouched stays shared, which the engine exploits."""
            first, shapes = entries[0], {name: like.shape for name, like in self.shapes.items()}
            shared = {
                name: value.detach()
                for name, value in first.items()
                if value.shape == shapes[name] and all(each[name] is value for each in entries)
            }
            return shared, stacks(entries, {n: s for n, s in shapes.items() if n not in shared})

        shared, own = apart([each.start for each in asked])
        start = shared | {name: stack[0] for name, stack in own.stacks.items()}
        corrections = [self._correction(each, recipe.decay) for each in asked]
        extra_loss, losses = None, [each.extra_loss for each in asked if each.extra_loss]
        if losses:
            models = [apart(each) for each in zip(*(loss.models for loss in losses), strict=True)]
            shapes = {
                n: t.shape[bool(requests[0].stacked) :] for n, t in losses[0].constants.items()
            }
            constants = stacks([loss.constants for loss in losses], shapes)
            extra_loss = StackedLoss(
                losses[0].function, layer_of(self._model, losses[0].layer), models, constants
            )
        return replace(
            self._task,
            start=ModelState.from_named(self._model, start),
            recipe=recipe,
            own=own,
            corrections=stacks(corrections, {n: self.shapes[n].shape for n in corrections[0]}),
            weights=self._sample_weights(requests),
            extra_loss=extra_loss,
        )

    def _correction(self, asked: Training, decay: float) -> Weights:
        given = asked.correction or {}
        if not (decay and asked.centre):
            return given
        pulls = {name: -decay * asked.centre[name] for name in self._parameters}
        return pulls | {name: pulls[name] + value for name, value in given.items()}

    def _sample_weights(self, requests: list[Request]) -> Tensor | None:
        given = {r.ids[0]: w for r in requests if (w := r.training.sample_weights) is not None}
        if not given:
            return None
        own, like = self._data.weights, self._task.start.parameters
        weights = (
            like.new_ones(len(self._data.examples)) if own is None else own.to(like, copy=True)
        )
        for id, values in given.items():
            weights[sent(self._data.rows_of(id), like.device)] *= values.detach()
        return weights


def scales_of(request: Request) -> list[float]:
    """For each of its clients."""
    scale = request.training.scale
    scales = list(scale) if isinstance(scale, Sequence) else [scale] * len(request.ids)
    if len(scales) != len(request.ids) or not all(isinstance(each, Real) for each in scales):
        raise ValueError("scale should be a number, or a list with one for each client")
    return scales
