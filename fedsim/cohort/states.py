"""What clients keep from one round to the next. One that never took part costs nothing."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from fedsim.learning.state import Weights


class ClientStates:
    """Named tensors for each client, under the name of whatever keeps them.

    They are stored on the CPU and only ever replaced, so a copy of the store shares them safely.
    """

    def __init__(self) -> None:
        self._states: dict[tuple[int, str], Weights] = {}

    def get(self, client: int, keeper: str, device: torch.device | str = "cpu") -> Weights:
        state = self._states.get((client, keeper), {})
        return {name: tensor.to(device, copy=True) for name, tensor in state.items()}

    def put(self, client: int, keeper: str, state: Mapping[str, Tensor]) -> None:
        self._states.pop((client, keeper), None)
        if state:
            copies = {n: t.detach().to("cpu", copy=True).contiguous() for n, t in state.items()}
            self._states[client, keeper] = copies

    def copy(self) -> "ClientStates":
        other = ClientStates()
        other.load(self)
        return other

    def load(self, other: "ClientStates") -> None:
        self._states = dict(other._states)

    def to_tensors(self) -> dict[str, Tensor]:
        """Under `{client}/{keeper}/{name}`."""
        return {
            f"{client}/{keeper}/{name}": tensor
            for (client, keeper), state in self._states.items()
            for name, tensor in state.items()
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "ClientStates":
        found: dict[tuple[int, str], Weights] = defaultdict(dict)
        for key, tensor in tensors.items():
            client, keeper, name = key.split("/", 2)
            found[int(client), keeper][name] = tensor
        states = cls()
        states._states = dict(found)
        return states
