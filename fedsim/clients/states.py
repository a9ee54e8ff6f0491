"""What clients keep from one round to the next. One that never took part costs nothing."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedsim.learning.batches import map_tensors
from fedsim.learning.state import Weights
from fedsim.tensors import sent

_CPU = torch.device("cpu")


class ClientStates:
    """Any state dict for each client, on the host; and a table, for states that are all alike.

    The state dicts go by the name of whatever keeps them, and are only ever replaced.
    """

    def __init__(self) -> None:
        self._each: dict[int, dict[str, dict[str, Any]]] = {}
        self.table = StateTable()

    def get(self, client: int, owner: str, device: torch.device = _CPU) -> dict[str, Any]:
        state = self._each.get(client, {}).get(owner, {})
        return map_tensors(lambda tensor: sent(tensor.clone(), device), state)

    def put(self, client: int, owner: str, state: Mapping[str, Any]) -> None:
        copies = map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), state)
        if copies or client in self._each:
            self._each[client] = self._each.get(client, {}) | {owner: copies}

    def move_to_table(self, owner: str) -> None:
        """For the built-in methods' states, which format 1 kept one by one."""
        if moved := {client: s[owner] for client, s in self._each.items() if s.get(owner)}:
            names = next(iter(moved.values()))
            stacks = {
                name: torch.stack([state[name] for state in moved.values()]) for name in names
            }
            self.table.put(list(moved), stacks)
            for client in moved:
                self._each[client] = {k: s for k, s in self._each[client].items() if k != owner}

    def of_clients(self, clients: Sequence[int]) -> dict[str, Any]:
        """Their part of the state dict, on the host."""
        known = [client for client in clients if client in self.table.places]
        rows = {name: stack.cpu() for name, stack in self.table.get(known).items()}
        each = {client: self._each[client] for client in clients if client in self._each}
        return {"each": each, "clients": known, "rows": rows}

    def update(self, state: Mapping[str, Any]) -> None:
        self._each |= state["each"]
        self.table.put(state["clients"], state["rows"])

    def snapshot(self) -> "Snapshot":
        """Cheap enough for every round."""
        snapshot = Snapshot(dict(self._each), self.table, len(self.table.places))
        self.table.snapshots.add(snapshot)
        return snapshot

    def state_dict(self) -> dict[str, Any]:
        return self.snapshot().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._each, self.table = {}, StateTable()
        self.update(state)


class StateTable:
    """Named tensors with a row for each client, so that a cohort's are read or written at once."""

    def __init__(self) -> None:
        self.places: dict[int, int] = {}  # each client's row, in the order of the rows
        self.stacks: Weights = {}  # with rows to spare
        self.snapshots = weakref.WeakSet[Snapshot]()

    def get(self, clients: Iterable[int]) -> Weights:
        """Copies, `[clients, ...]`, from wherever the table is."""
        places = self._indices([self.places[client] for client in clients])
        return {name: stack.index_select(0, places) for name, stack in self.stacks.items()}

    def put(self, clients: Sequence[int], rows: Weights) -> None:
        if not (clients and rows):
            return
        known = len(self.places)
        found = [self.places.setdefault(client, len(self.places)) for client in clients]
        self._make_room(rows, known)
        places = self._indices(found)
        if self.snapshots and min(found) < known:
            before = self.get(clients)
            for snapshot in self.snapshots:
                snapshot.overwritten.append((places, before))
        for name, stack in self.stacks.items():
            stack.index_copy_(0, places, rows[name].detach().to(stack))

    def move(self, device: torch.device) -> None:
        self.stacks = {name: stack.to(device) for name, stack in self.stacks.items()}

    def _make_room(self, like: Weights, known: int) -> None:
        for name, rows in like.items():
            old = self.stacks.get(name, rows[:0])
            if len(old) < len(self.places):
                wider = old.new_empty(max(len(self.places), 3 * known // 2), *old.shape[1:])
                wider[:known] = old[:known]
                self.stacks[name] = wider

    def _indices(self, places: list[int]) -> Tensor:
        device = next((stack.device for stack in self.stacks.values()), _CPU)
        return sent(places, device, torch.int64)


@dataclass(eq=False)
class Snapshot:
    """The states as they were. It keeps the rows of the table that have been overwritten since."""

    each: dict[int, Any]
    table: StateTable
    count: int
    overwritten: list[tuple[Tensor, Weights]] = field(default_factory=list)

    def state_dict(self) -> dict[str, Any]:
        """It may share the table's memory, so save or load it at once."""
        rows = {}
        for name, stack in self.table.stacks.items():
            stack = stack.to(_CPU, copy=bool(self.overwritten))
            for places, before in reversed(self.overwritten):
                stack.index_copy_(0, places.cpu(), before[name].cpu())
            rows[name] = stack[: self.count]
        return {"each": self.each, "clients": list(self.table.places)[: self.count], "rows": rows}
