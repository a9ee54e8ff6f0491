"""Random crops and flips of images, drawn on their device from a hash of the moment and the row."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from fedsim.data.examples import Moment
from fedsim.data.federation import Federation
from fedsim.errors import InputError
from fedsim.inputs import Inputs

_LOW_BITS = 2**32 - 1


@dataclass(frozen=True)
class CropAndFlip:
    crop: bool
    flip: bool

    def __call__(self, x: Inputs, rows: Tensor, moment: Moment) -> Tensor:
        """`x` is [rows, channels, height, width]. One gather does both."""
        assert isinstance(x, Tensor)
        count, channels, height, width = x.shape
        margin = max(1, min(height, width) // 8) if self.crop else 0
        shifts = 2 * margin + 1
        draw = _hash(rows, moment)[:, None]
        columns = torch.arange(width, device=x.device)
        if self.flip:
            columns = torch.where(draw % 2 == 1, columns.flip(0), columns)
        columns = columns + draw // 2 % shifts
        lines = torch.arange(height, device=x.device) + draw // (2 * shifts) % shifts
        places = lines[:, None, :, None] * (width + 2 * margin) + columns[:, None, None, :]
        padded = functional.pad(x, (margin,) * 4).flatten(2)
        return padded.gather(2, places.flatten(2).expand(count, channels, -1)).view(x.shape)


def augmented(federation: Federation, steps: Collection[str]) -> Federation:
    shape = federation.input_shape
    if isinstance(shape, dict) or len(shape) != 3:
        raise InputError(
            f"data.augment: it needs images of (channels, height, width), but the inputs are "
            f"{shape}. Remove the key."
        )
    if federation.target.kind in ("pixels", "image"):
        raise InputError(
            "data.augment: it moves the inputs and not the labels, which here are pixels too. "
            "Remove the key, and transform both in a torch data set."
        )
    augment = CropAndFlip(crop="crop" in steps, flip="flip" in steps)
    return replace(federation, train=replace(federation.train, augment=augment))


def _hash(rows: Tensor, moment: Moment) -> Tensor:
    """32 bits for each row. The moment enters as plain numbers, so nothing waits for the device."""
    key = hashlib.sha256("augment {} {} {}".format(*moment).encode()).digest()
    bits = (rows ^ (rows >> 32)) & _LOW_BITS
    for start in (0, 4, 8):
        # The multiplier has 27 bits, so the product fits in an int64.
        bits = (bits ^ int.from_bytes(key[start : start + 4])) * 0x45D9F3B & _LOW_BITS
        bits = bits ^ (bits >> 16)
    return bits
