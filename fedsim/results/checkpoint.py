"""The checkpoint of a run: one safetensors file, with all that is not a tensor as JSON."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedsim.clients.states import ClientStates
from fedsim.data.federation import Indices
from fedsim.data.rules import DataRules
from fedsim.errors import InputError, describe, refuse_newer
from fedsim.files import write_atomically
from fedsim.learning.state import ModelState
from fedsim.rounds.strategy_state import SavedStrategy

FORMAT = 1


@dataclass(frozen=True)
class SavedPrivacy:
    state: dict[str, Any]
    noise_multipliers: np.ndarray
    steps: np.ndarray  # as the ledger had them


@dataclass(frozen=True)
class Checkpoint:
    """A run as it stood after a round. Nothing in it changes as the run goes on."""

    identity: dict[str, Any]  # the settings, data and code, which a resumed run must share
    progress: dict[str, Any]
    tables: dict[str, list[int]]  # the length and checksum of each CSV file that grows
    model: ModelState
    strategy: SavedStrategy
    rounds_trained: Indices  # by each client
    privacy: SavedPrivacy | None
    clients: ClientStates
    callbacks: Tensor | None  # their state, packed

    def save(self, path: Path) -> None:
        tensors = {
            "parameters": self.model.parameters,
            "rounds_trained": torch.from_numpy(self.rounds_trained),
            **{f"buffers/{name}": b for name, b in self.model.buffers.items()},
            **{f"strategy/{name}": tensor for name, tensor in self.strategy.tensors.items()},
            **{f"clients/{name}": tensor for name, tensor in self.clients.to_tensors().items()},
        }
        if self.callbacks is not None:
            tensors["callbacks"] = self.callbacks
        if self.privacy:
            tensors["privacy/noise_multipliers"] = torch.tensor(self.privacy.noise_multipliers)
            tensors["privacy/steps"] = torch.tensor(self.privacy.steps)
        header = {
            "privacy": self.privacy and self.privacy.state,
            "format": FORMAT,
            "identity": self.identity,
            "progress": self.progress,
            "tables": self.tables,
            "strategy": self.strategy.tree,
            "unsaved": self.strategy.unsaved,
        }
        write_tensors(path, tensors, {"fedsim": json.dumps(header)})

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        with _reading(path):
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["fedsim"])
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            refuse_newer(path, header["format"], FORMAT)
            arrays = {name: t.numpy() for name, t in _under("privacy/", tensors).items()}
            return cls(
                header["identity"],
                header["progress"],
                header["tables"],
                ModelState(tensors["parameters"], _under("buffers/", tensors)),
                SavedStrategy(header["strategy"], _under("strategy/", tensors), header["unsaved"]),
                tensors["rounds_trained"].numpy(),
                SavedPrivacy(header["privacy"], **arrays) if arrays else None,
                ClientStates.from_tensors(_under("clients/", tensors)),
                tensors.get("callbacks"),
            )


def stored_rules(path: Path) -> DataRules | None:
    """Of the run whose checkpoint is at `path`, if there is one. Its data needs them first."""
    if not path.exists():
        return None
    with _reading(path), safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["fedsim"])
        refuse_newer(path, header["format"], FORMAT)
        return DataRules(header["identity"].get("data_rules", DataRules.POSITIONAL))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, and cannot resume: {describe(error)}") from error


def write_tensors(
    path: Path, tensors: dict[str, Tensor], header: dict[str, str] | None = None
) -> None:
    write_atomically(
        path, safetensors.torch.save({n: t.contiguous() for n, t in tensors.items()}, header)
    )


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
