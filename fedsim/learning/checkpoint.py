"""A Learner's checkpoint: a torch file of state dicts, which runs no code when it is loaded."""

import copy
import pickle
from pathlib import Path
from typing import Any

import torch

from fedsim.files import replacing

FORMAT = 1


def save_states(path: Path, parts: dict[str, Any]) -> None:
    states = {key: part.state_dict() for key, part in parts.items()}
    with replacing(path) as file:
        torch.save({"format": FORMAT, **states}, file)


def load_states(path: Path, parts: dict[str, Any]) -> None:
    """Load each part's state, or else leave all of them as they were."""
    try:
        states = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(
            f"{path} is damaged, or holds more than tensors and plain values "
            f"({type(error).__name__})."
        ) from error
    if missing := [key for key in parts if not isinstance(states, dict) or key not in states]:
        raise ValueError(f"{path} has no {' or '.join(missing)}.")
    if states.get("format", FORMAT) > FORMAT:
        raise ValueError(f"{path} was written by a newer fedsim. Upgrade to load it.")
    before = {key: copy.deepcopy(part.state_dict()) for key, part in parts.items()}
    try:
        for key, part in parts.items():
            part.load_state_dict(states[key])
    except (RuntimeError, ValueError, KeyError) as error:
        for key, part in parts.items():  # torch stops half way through
            part.load_state_dict(before[key])
        raise ValueError(f"{path} does not fit this Learner. {error}") from error
