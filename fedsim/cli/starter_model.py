"""`fedsim init`: a built-in model that suits the task, and an optimiser that trains it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.data.federation import Federation
from fedsim.errors import InputError

_OWN = (
    'For a model of your own, name it as "file.py:function" in the file of a plain `fedsim init`.'
)
_BLOCK = 1024  # rows


@dataclass(frozen=True)
class Choice:
    keys: dict[str, tuple[object, str]]  # of [model], each with its comment
    optimizer: str
    lr: float


def choose_model(federation: Federation) -> Choice:
    (x, y), kind = federation.train.sample(8), federation.target.kind
    if not isinstance(x, Tensor):
        raise InputError(f"The inputs are a dict, which no built-in model takes. {_OWN}")
    shapes = f"inputs of shape {tuple(x.shape[1:])} and labels of shape {tuple(y.shape[1:])}"
    if not x.is_floating_point():
        if x.ndim != 2 or kind in ("pixels", "image"):
            raise InputError(
                f"No built-in model takes whole numbers as {shapes}. Store them as floats. {_OWN}"
            )
    elif kind == "pixels" or kind == "image":
        pixels = x.shape[1 if x.ndim == 3 else 2 :]
        if 3 <= x.ndim <= 5 and y.shape[-len(pixels) :] == pixels and y.ndim <= len(pixels) + 2:
            return _unet(y[0].numel() // pixels.numel() if kind == "image" else None)
    if kind == "pixels" or (kind == "tokens" and (x.ndim > 3 or x.shape[1:2] != y.shape[1:])):
        cure = "Put the inputs' channels first, and store an image to predict as floats. "
        raise InputError(f"No built-in model fits {shapes}. {cure * (kind == 'pixels')}{_OWN}")
    if kind == "tokens" or not x.is_floating_point():
        return _lstm(federation, has_ids=not x.is_floating_point())
    return _mlp(federation)


def _unet(channels: int | None) -> Choice:
    keys: dict[str, tuple[object, str]] = {
        "name": ("unet", 'or your own as "file.py:function"'),
        "width": (16, "the channels of its first level"),
    }
    if channels:
        keys["channels"] = channels, "of the image to predict"
    return Choice(keys, "adam", 0.003)


def _lstm(federation: Federation, has_ids: bool) -> Choice:
    keys: dict[str, tuple[object, str]] = {
        "name": ("lstm", 'or your own as "file.py:function"'),
        "width": (128, "the size of its hidden state"),
    }
    if has_ids:
        why = "the inputs are taken as token ids; store quantities as floats"
        keys["vocabulary"] = _vocabulary(federation), why
    if federation.target.kind == "tokens":
        keys["per_token"] = True, "a prediction at every step"
    return Choice(keys, "adam", 0.01)


def _vocabulary(federation: Federation) -> int:
    examples, largest = federation.train.examples, 0
    for rows in torch.arange(len(examples)).split(_BLOCK):
        x, _ = examples.take(rows)
        assert isinstance(x, Tensor)
        if x.min() < 0:
            raise InputError(
                "The inputs are whole numbers, and some are negative, so they are no token ids. "
                "Store them as floats."
            )
        largest = max(largest, int(x.max()))
    # A label may be a token that the inputs happen to lack.
    return max(largest + 1, federation.target.outputs * (federation.target.kind == "tokens"))


def _mlp(federation: Federation) -> Choice:
    """Its rate is smaller for larger inputs, on which SGD would diverge."""
    (x, _), kind = federation.train.sample(256), federation.target.kind
    assert isinstance(x, Tensor)
    energy = float(x.flatten(1).square().sum(1).mean()) + 1
    rate = min(0.02, 1 / energy) if kind == "number" else min(0.1, 10 / energy)
    if kind in ("labels", "image"):  # the loss is a mean over the outputs, so each one's is small
        rate = min(1.0, rate * federation.target.outputs)
    keys: dict[str, tuple[object, str]] = {
        "name": ("mlp", 'or "linear", or your own as "file.py:function"'),
        "hidden": ([64], "the widths of its layers"),
    }
    return Choice(keys, "sgd", float(f"{rate:.0e}"))
