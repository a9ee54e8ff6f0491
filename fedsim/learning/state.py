"""The part of a model that travels between server and clients."""

import copy
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fedsim.learning.flat import copy_into, flatten, unflatten
from fedsim.tensors import identical

Buffers = dict[str, Tensor]
Weights = dict[str, Tensor]  # trainable parameters and buffers, by their names in the model


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def frozen_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Under each of their names."""
    named = model.named_parameters(remove_duplicate=False)
    return {name: parameter for name, parameter in named if not parameter.requires_grad}


def copy_trainable(model: nn.Module) -> nn.Module:
    """A copy of the model that shares its frozen parameters."""
    return copy.deepcopy(model, {id(p): p for p in model.parameters() if not p.requires_grad})


def set_gradients(model: nn.Module, gradient: Tensor) -> None:
    """Give the trainable parameters views of a flat gradient."""
    parameters = list(trainable(model).values())
    for parameter, piece in zip(parameters, unflatten(gradient, parameters), strict=True):
        parameter.grad = piece


@dataclass(frozen=True)
class ModelState:
    """The trainable parameters as one flat tensor, and the buffers. Frozen parameters stay put."""

    parameters: Tensor
    buffers: Buffers
    method: Weights = field(default_factory=dict)  # a method's server state; in a reply, its report

    @classmethod
    def of(cls, model: nn.Module) -> "ModelState":
        buffers = {name: buffer.detach().clone() for name, buffer in model.named_buffers()}
        return cls(flatten(trainable(model).values()), buffers)

    def to(self, device: torch.device) -> "ModelState":
        return ModelState(
            self.parameters.to(device), moved(self.buffers, device), moved(self.method, device)
        )

    @torch.no_grad()
    def load_into(self, model: nn.Module) -> None:
        copy_into(list(trainable(model).values()), self.parameters)
        for name, buffer in model.named_buffers():
            buffer.copy_(self.buffers[name])

    def named(self, model: nn.Module) -> Weights:
        """Views, by their names in `model`."""
        parameters = trainable(model)
        pieces = unflatten(self.parameters, list(parameters.values()))
        buffers = {name: self.buffers[name] for name, _ in model.named_buffers()}
        return dict(zip(parameters, pieces, strict=True)) | buffers

    @classmethod
    def from_named(cls, model: nn.Module, weights: Weights) -> "ModelState":
        buffers = {name: weights[name] for name, _ in model.named_buffers()}
        return cls(flatten(weights[name] for name in trainable(model)), buffers)

    def tensors(self) -> list[Tensor]:
        """Secure aggregation encodes and hashes them in this order."""
        return [self.parameters, *self.buffers.values(), *self.method.values()]

    def is_identical(self, other: "ModelState") -> bool:
        return all(map(identical, self.tensors(), other.tensors()))

    def is_finite(self, start: "ModelState") -> bool:
        """It waits for a device only once."""
        extremes = torch.stack(self.parameters.aminmax())
        faults = [
            newly_non_finite(tensor, before[name]).any()
            for now, before in ((self.buffers, start.buffers), (self.method, start.method))
            for name, tensor in now.items()
        ]
        return not torch.stack([~extremes.isfinite().all(), *faults]).any()


def moved(tensors: Weights, device: torch.device) -> Weights:
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def all_finite(tensor: Tensor) -> bool:
    """An extreme is NaN or infinite if any value is, and is far quicker than testing each."""
    return all(math.isfinite(extreme) for extreme in tensor.aminmax())


def newly_non_finite(buffer: Tensor, start: Tensor) -> Tensor:
    """Where only `start` is finite. An attention mask starts with infinities."""
    return start.isfinite() & ~buffer.isfinite()
