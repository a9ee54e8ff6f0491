"""What clients keep from one round to the next. One that never took part costs nothing."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fedsim.learning.state import Weights
from fedsim.tensors import sent

_CPU = torch.device("cpu")


class ClientStates:
    """Named tensors for each client, under the name of whatever keeps them.

    They are stored on the CPU and only ever replaced, so a copy of the store shares them safely.
    """

    def __init__(self) -> None:
        self._states: dict[int, dict[str, Weights]] = {}

    def get(self, client: int, owner: str, device: torch.device = _CPU) -> Weights:
        state = self._states.get(client, {}).get(owner, {})
        return {name: sent(tensor.clone(), device) for name, tensor in state.items()}

    def put(self, client: int, owner: str, state: Mapping[str, Tensor]) -> None:
        copies = {n: t.detach().to("cpu", copy=True).contiguous() for n, t in state.items()}
        if copies or client in self._states:
            self._states[client] = self._states.get(client, {}) | {owner: copies}

    def of_clients(self, clients: Iterable[int]) -> "ClientStates":
        part = ClientStates()
        part._states = {
            client: self._states[client] for client in clients if client in self._states
        }
        return part

    def update(self, other: "ClientStates") -> None:
        self._states |= other._states

    def copy(self) -> "ClientStates":
        other = ClientStates()
        other.load(self)
        return other

    def load(self, other: "ClientStates") -> None:
        self._states = dict(other._states)

    def to_tensors(self) -> dict[str, Tensor]:
        """Under `{client}/{owner}/{name}`."""
        return {
            f"{client}/{owner}/{name}": tensor
            for client, states in self._states.items()
            for owner, state in states.items()
            for name, tensor in state.items()
        }

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "ClientStates":
        states = cls()
        for key, tensor in tensors.items():
            client, owner, name = key.split("/", 2)
            states._states.setdefault(int(client), {}).setdefault(owner, {})[name] = tensor
        return states
