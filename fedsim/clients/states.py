"""What clients keep from one round to the next. One that never took part costs nothing."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fedsim.learning.batches import map_tensors
from fedsim.tensors import sent

_CPU = torch.device("cpu")


class ClientStates:
    """State dicts for each client, under the name of whatever keeps them.

    They are stored on the CPU and only ever replaced, so a snapshot shares them safely.
    """

    def __init__(self) -> None:
        self._states: dict[int, dict[str, dict[str, Any]]] = {}

    def get(self, client: int, owner: str, device: torch.device = _CPU) -> dict[str, Any]:
        state = self._states.get(client, {}).get(owner, {})
        return map_tensors(lambda tensor: sent(tensor.clone(), device), state)

    def put(self, client: int, owner: str, state: Mapping[str, Any]) -> None:
        copies = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), state)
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

    def state_dict(self) -> dict[int, dict[str, Any]]:
        """By client, and then by owner. It is a shallow copy, cheap enough for every round."""
        return dict(self._states)

    def load_state_dict(self, state: Mapping[int, dict[str, Any]]) -> None:
        self._states = dict(state)
