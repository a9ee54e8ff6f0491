"""A Learner's checkpoint: a torch file of state dicts, which runs no code when it is loaded."""

import copy
import inspect
import logging
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fedsim.errors import refuse_newer
from fedsim.files import replacing
from fedsim.learning.callbacks.hooks import Hooks
from fedsim.learning.private import torch_optimizer

logger = logging.getLogger(__name__)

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


class FitState:
    """What a lone Learner's next `fit` goes on from: the epochs done, and the callbacks' state."""

    def __init__(self) -> None:
        self._hooks: Hooks | None = None  # of the latest fit
        self._loaded: dict[str, Any] = {"epoch": 0, "callbacks": {}}

    @property
    def epoch(self) -> int:
        return (self._hooks.context.epoch or 0) if self._hooks else self._loaded["epoch"]

    def state_dict(self) -> dict[str, Any]:
        if not self._hooks:
            return self._loaded
        return {"epoch": self.epoch, "callbacks": self._hooks.state_dict()["callbacks"]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = {"epoch": int(state["epoch"]), "callbacks": dict(state["callbacks"])}
        self._hooks = None

    def hand_to(self, hooks: Hooks) -> None:
        """A loaded state waits until an epoch has begun, so a fit that is refused loses none."""
        saved = self._loaded["callbacks"] if self.epoch == self._loaded["epoch"] else {}
        own = hooks.stateful()
        for name, state in saved.items():
            if name in own:
                own[name].load_state_dict(state)
            else:
                logger.warning("The checkpoint has the state of %r, which this fit lacks.", name)
        hooks.context.epoch = self.epoch
        self._hooks = hooks
