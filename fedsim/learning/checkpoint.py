"""A Learner's checkpoint: a torch file of state dicts, which runs no code when it is loaded."""

import copy
import inspect
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fedsim.errors import refuse_newer
from fedsim.files import replacing
from fedsim.learning.private import torch_optimizer

FORMAT = 1


def save_states(path: Path, parts: dict[str, Any]) -> None:
    states = {key: _plain(part.state_dict()) for key, part in parts.items()}
    with replacing(path) as file:
        torch.save({"format": FORMAT, **states}, file)


def _plain(state: Any) -> Any:
    """`state` with Python's numbers for numpy's, which a schedule may hold and loading refuses."""
    if isinstance(state, np.generic):
        return state.item()
    if type(state) in (list, tuple):
        return type(state)(map(_plain, state))
    if isinstance(state, dict):
        plain = copy.copy(state)  # keeps the version numbers that torch attaches to a model's state
        plain.clear()
        for key, value in state.items():
            plain[_plain(key)] = _plain(value)
        return plain
    return state


def load_states(path: Path, parts: dict[str, Any], optional: dict[str, Any]) -> None:
    """Load each part's state, or else leave all of them as they were."""
    with path.open("rb") as file:
        try:
            _check_crcs(file)
            states = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # which one depends on where the damage is
            raise ValueError(
                f"{path} is damaged, or holds more than tensors and plain values "
                f"({type(error).__name__})."
            ) from error
    if missing := [key for key in parts if not isinstance(states, dict) or key not in states]:
        raise ValueError(f"{path} has no {' or '.join(missing)}.")
    refuse_newer(path, states.get("format", FORMAT), FORMAT)
    parts = parts | {key: part for key, part in optional.items() if key in states}
    before = {key: copy.deepcopy(part.state_dict()) for key, part in parts.items()}
    try:
        for key, part in parts.items():
            _load_state(part, states[key])
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        for key, part in parts.items():  # torch stops half way through
            part.load_state_dict(before[key])
        raise ValueError(f"{path} does not fit this Learner. {error}") from error


def _check_crcs(file: BinaryIO) -> None:
    """A torch file is a zip archive, with checksums unless torch was told to leave them out."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if any(entry.CRC for entry in archive.infolist()) and (name := archive.testzip()):
                raise zipfile.BadZipFile(f"{name} does not match its checksum")
    file.seek(0)


def _load_state(part: Any, state: Any) -> None:
    """torch takes Adam's state for SGD, and any scheduler's for any other."""
    if isinstance(part, LRScheduler):
        settings = inspect.signature(type(part)).parameters.keys() & part.state_dict().keys()
        _refuse_missing("scheduler", part, settings - {*state, "verbose"})  # only torch 2.6 has it
    part.load_state_dict(state)
    if isinstance(inner := torch_optimizer(part), Optimizer):
        # Loading adds `differentiable` to the defaults even of an optimiser that has no use for it.
        settings = inner.defaults.keys() - {"differentiable"}
        _refuse_missing("optimizer", inner, settings - inner.param_groups[0].keys())


def _refuse_missing(kind: str, part: object, missing: set[str]) -> None:
    if missing:
        raise ValueError(
            f"It was saved with another {kind} than {type(part).__name__}: "
            f"it has no {', '.join(sorted(missing))}."
        )
