"""Callbacks' state as one tensor of bytes, to be kept among other tensors. It runs no code."""

import io

import torch
from torch import Tensor

from fedsim.learning.callbacks.hooks import Hooks


def packed_state(hooks: Hooks) -> Tensor:
    content = io.BytesIO()
    torch.save(hooks.state_dict(), content)
    return torch.frombuffer(content.getbuffer(), dtype=torch.uint8).clone()


def load_packed_state(hooks: Hooks, packed: Tensor) -> None:
    hooks.load_state_dict(torch.load(io.BytesIO(packed.numpy().tobytes()), weights_only=True))
