"""Callbacks on clients."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from fedsim.clients.states import ClientStates
from fedsim.learning.callbacks.hooks import Context, Hooks

_OWNER = "callbacks"


@dataclass(eq=False)
class ClientCallbacks:
    """Each round, a client gets fresh copies and its own saved state. None sees another's data."""

    originals: Sequence[object]
    states: ClientStates
    folder: Path | None = None  # the run's, once there is one

    @contextmanager
    def of(self, client: int, round: int, model: nn.Module) -> Iterator[Hooks]:
        context = Context(model, round=round, client=client, folder=self.folder)
        hooks = Hooks(copy.deepcopy(self.originals), context)
        if saved := self.states.get(client, _OWNER):
            hooks.load_state_dict(saved)
        yield hooks
        if hooks.stateful():
            self.states.put(client, _OWNER, hooks.state_dict())
