"""From methods' `Training`s to an engine's task: what is checked, and what clients can share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.clients.methods.method import ExtraLoss, Training, layer_of, require_shapes
from fedsim.clients.task import PerClient, Recipe, StackedLoss, Task
from fedsim.data.federation import ClientData
from fedsim.errors import suggestion
from fedsim.learning.state import ModelState, Weights, moved, trainable
from fedsim.tensors import sent


@dataclass(frozen=True, eq=False)
class Request:
    ids: list[int]
    stacked: int  # how many clients' tensors are stacked; 0 for one client's, which are not
    training: Training
    shuffle: int  # which of the round's shuffles it takes


def joined(owners: Sequence[Any], values: Sequence[Tensor], like: Tensor) -> Tensor:
    """`[clients, ...]`, from each owner's value: a stack, or one that its clients share.

    It has the type of `like`, or one client's wider type would become everyone's.
    """
    if all(value is values[0] for value in values) and values[0].shape == like.shape:
        return (
            values[0].detach().to(like).expand(sum(len(each.ids) for each in owners), *like.shape)
        )
    if not owners[0].stacked:
        return torch.stack([value.detach().to(like) for value in values])
    pairs = zip(owners, values, strict=True)
    stacks = [value.detach().to(like).expand(owner.stacked, *like.shape) for owner, value in pairs]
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
            if not torch.is_tensor(weights):
                raise TypeError(
                    f"sample_weights should be a tensor, not a {type(weights).__name__}"
                )
            if weights.shape != ((rows := int(self._data.sizes[request.ids[0]])),):
                raise ValueError(f"sample_weights has shape {tuple(weights.shape)}, not ({rows},)")
        scales_of(request)
        loss = asked.extra_loss and self._kind_of_loss(asked.extra_loss, count)
        recipe = self.recipe(asked)
        length, pulls = (recipe.epochs, recipe.steps), (recipe.proximal_mu, recipe.decay)
        names = frozenset(correction), frozenset(self.frozen(asked))
        return length, pulls, names, recipe.same_batch, asked.lr, loss, request.shuffle

    def _kind_of_loss(self, loss: ExtraLoss, count: int) -> object:
        if not isinstance(loss, ExtraLoss):
            raise TypeError(f"extra_loss should be an ExtraLoss, not a {type(loss).__name__}")
        for weights in loss.models:
            require_shapes("each of an extra loss's models", weights, self.shapes, count)
        for name, value in loss.constants.items():
            if not torch.is_tensor(value) or (count and value.shape[:1] != (count,)):
                stacked = f" with a leading axis of {count} clients" * bool(count)
                raise ValueError(f"constants[{name!r}] should be a tensor{stacked}")
        shapes = tuple((n, t.shape[bool(count) :], t.dtype) for n, t in loss.constants.items())
        return loss.function, layer_of(self._model, loss.layer), len(loss.models), shapes

    def recipe(self, asked: Training) -> Recipe:
        recipe = self._task.recipe
        for name, count in ("epochs", asked.epochs), ("steps", asked.steps):
            if not (count is None or (isinstance(count, Integral) and count >= 1)):
                raise ValueError(f"{name} should be a whole number, 1 or more, not {count!r}")
        if asked.steps and asked.epochs:
            raise ValueError("a Training takes epochs or steps, not both")
        if asked.steps or asked.epochs:
            steps = int(asked.steps) if asked.steps else None
            recipe = replace(recipe, epochs=int(asked.epochs or 1), steps=steps)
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

        def stacks(entries: Sequence[Weights], like: Weights) -> PerClient:
            found = {n: joined(requests, [e[n] for e in entries], t) for n, t in like.items()}
            return PerClient(places, found)

        def apart(entries: Sequence[Weights]) -> tuple[Weights, PerClient]:
            """What every client passed on untouched stays shared, which the engine exploits."""
            like = self.shapes
            shared = {
                name: value.detach().to(like[name])
                for name, value in entries[0].items()
                if value.shape == like[name].shape and all(each[name] is value for each in entries)
            }
            return shared, stacks(entries, {n: t for n, t in like.items() if n not in shared})

        shared, own = apart([each.start for each in asked])
        start = shared | {name: stack[0] for name, stack in own.stacks.items()}
        corrections = [self._correction(each, recipe.decay) for each in asked]
        extra_loss, losses = None, [each.extra_loss for each in asked if each.extra_loss]
        if losses:
            models = [apart(each) for each in zip(*(loss.models for loss in losses), strict=True)]
            first, device = losses[0].constants, self._data.device
            one = {n: t[0] for n, t in first.items()} if requests[0].stacked else first
            constants = stacks([loss.constants for loss in losses], moved(one, device))
            constants.stacks.update({n: t.clone() for n, t in constants.stacks.items()})
            extra_loss = StackedLoss(
                losses[0].function, layer_of(self._model, losses[0].layer), models, constants
            )
        return replace(
            self._task,
            start=ModelState.from_named(self._model, start),
            recipe=recipe,
            own=own,
            corrections=stacks(corrections, {n: self.shapes[n] for n in corrections[0]}),
            weights=self._sample_weights(requests),
            extra_loss=extra_loss,
        )

    def _correction(self, asked: Training, decay: float) -> Weights:
        given = asked.correction or {}
        if not (decay and asked.centre):
            return given
        pulls = {name: -decay * asked.centre[name].to(p) for name, p in self._parameters.items()}
        return pulls | {name: pulls[name] + value.to(pulls[name]) for name, value in given.items()}

    def _sample_weights(self, requests: list[Request]) -> Tensor | None:
        given = {r.ids[0]: w for r in requests if (w := r.training.sample_weights) is not None}
        if not given:
            return None
        own, like = self._data.weights, self._task.start.parameters
        weights = (
            like.new_ones(len(self._data.examples)) if own is None else own.to(like, copy=True)
        )
        for id, values in given.items():
            weights[sent(self._data.rows_of(id), like.device)] *= values.detach().to(like)
        return weights


def scales_of(request: Request) -> list[float]:
    """For each of its clients."""
    scale = request.training.scale
    scales = list(scale) if isinstance(scale, Sequence) else [scale] * len(request.ids)
    if len(scales) != len(request.ids) or not all(isinstance(each, Real) for each in scales):
        raise ValueError("scale should be a number, or a list with one for each client")
    return scales
