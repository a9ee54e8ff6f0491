"""Smaller forms of an update. Each takes a stack of them, `[clients, parameters]`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from fedsim.errors import InputError

Message = dict[str, Tensor]  # each [clients, ...]
Generators = Iterable[Generator]  # one for each client


class Compressor(ABC):
    error_feedback: bool

    @abstractmethod
    def encode(self, updates: Tensor, generators: Generators) -> Message: ...

    @abstractmethod
    def decode(self, message: Message, size: int) -> Tensor: ...

    def approximate(self, updates: Tensor, generators: Generators) -> Tensor:
        """What the server makes of them. A simulation needs no more."""
        return self.decode(self.encode(updates, generators), updates.shape[1])


@dataclass(frozen=True)
class TopK(Compressor):
    """The largest values and their places (Stich et al., arXiv 1809.07599)."""

    share: float = 0.01
    error_feedback: bool = True

    def __post_init__(self) -> None:
        if not (type(self.share) in (int, float) and 0 < self.share <= 1):
            raise InputError(f"share should be above 0 and at most 1, not {self.share!r}.")

    def encode(self, updates: Tensor, generators: Generators) -> Message:
        count = max(1, round(self.share * updates.shape[1]))
        places = updates.abs().topk(count, dim=1, sorted=False).indices
        kind = torch.int32 if updates.shape[1] < 2**31 else torch.int64
        return {"values": updates.gather(1, places), "places": places.to(kind)}

    def decode(self, message: Message, size: int) -> Tensor:
        values = message["values"]
        return values.new_zeros(len(values), size).scatter_(1, message["places"].long(), values)


@dataclass(frozen=True)
class Quantize(Compressor):
    """Each value goes at random to one of the two nearest of `2^bits` even levels, so that it is
    right on average (Suresh et al., arXiv 1611.00429). Layers differ in scale, so each block of
    values has levels of its own, from its least to its greatest.
    """

    bits: int = 4
    error_feedback: bool = False

    _BLOCK = 512

    def __post_init__(self) -> None:
        if not (type(self.bits) is int and 1 <= self.bits <= 8):
            raise InputError(f"bits should be a whole number from 1 to 8, not {self.bits!r}.")

    def approximate(self, updates: Tensor, generators: Generators) -> Tensor:
        levels, least, spacing = self._round(updates, generators)
        return levels.mul_(spacing).add_(least).flatten(1)[:, : updates.shape[1]]

    def encode(self, updates: Tensor, generators: Generators) -> Message:
        levels, least, spacing = self._round(updates, generators)
        levels = levels.flatten(1)[:, : updates.shape[1]].to(torch.uint8)
        return {"levels": _regrouped(levels, self.bits, 8), "least": least, "spacing": spacing}

    def decode(self, message: Message, size: int) -> Tensor:
        levels = _regrouped(message["levels"], 8, self.bits)[:, :size].to(message["least"])
        blocks = self._blocks(levels).mul(message["spacing"]).add_(message["least"])
        return blocks.flatten(1)[:, :size]

    def _round(self, updates: Tensor, generators: Generators) -> tuple[Tensor, Tensor, Tensor]:
        blocks, top = self._blocks(updates), 2**self.bits - 1
        least = blocks.amin(dim=2, keepdim=True)
        spacing = (blocks.amax(dim=2, keepdim=True) - least) / top
        draws = torch.empty_like(blocks)
        for row, generator in zip(draws, generators, strict=True):
            row.uniform_(generator=generator)
        levels = draws.addcdiv_(blocks.sub_(least), spacing.where(spacing > 0, 1))
        return levels.floor_().clamp_(max=top), least, spacing

    def _blocks(self, rows: Tensor) -> Tensor:
        """`[clients, blocks, values]`, with the last block filled up by its own last value."""
        filling = rows[:, -1:].expand(-1, -rows.shape[1] % self._BLOCK)
        return torch.cat([rows, filling], dim=1).view(len(rows), -1, self._BLOCK)


def _regrouped(numbers: Tensor, bits: int, new_bits: int) -> Tensor:
    """Each row's stream of bits, cut into numbers of another width."""
    shifts = torch.arange(8, dtype=torch.uint8, device=numbers.device)
    stream = (numbers[..., None] >> shifts[:bits] & 1).flatten(1)
    groups = F.pad(stream, (0, -stream.shape[1] % new_bits)).view(len(numbers), -1, new_bits)
    return (groups << shifts[:new_bits]).sum(dim=2, dtype=torch.uint8)


class OwnCompressor(Compressor):
    """A user's. It sees one client at a time, so that no client can change another's update."""

    def __init__(self, own: Any) -> None:
        self._own, self.error_feedback = own, getattr(own, "error_feedback", False)
        self._form: dict[str, str] | None = None

    def encode(self, updates: Tensor, generators: Generators) -> Message:
        (update,), (generator,) = updates, generators
        message = self._own.encode(update.clone(), generator)
        is_named = isinstance(message, dict) and all(type(name) is str for name in message)
        if not (is_named and message and all(map(torch.is_tensor, message.values()))):
            raise TypeError("encode should return a dict of tensors, by their names")
        self._form = self._form or _form_of(message)
        if (form := _form_of(message)) != self._form:
            raise ValueError(f"every message should be like the first, {self._form}, not {form}")
        return {name: tensor.detach()[None] for name, tensor in message.items()}

    def decode(self, message: Message, size: int) -> Tensor:
        update = self._own.decode({name: stack[0] for name, stack in message.items()}, size)
        if not (torch.is_tensor(update) and update.shape == (size,)):
            raise TypeError(f"decode should return a tensor of shape ({size},)")
        return update.detach()[None]


def _form_of(message: Message) -> dict[str, str]:
    return {name: f"{tensor.dtype} {list(tensor.shape)}" for name, tensor in message.items()}


BUILT_IN: dict[str, type[Compressor]] = {"top-k": TopK, "quantize": Quantize}
