"""The checkpoint of a run: the state dicts of its parts, as they stood after a round.

identity    the settings, data and code, which a resumed run must share
progress    the round, and what the loop carries from one to the next
tables      the length and checksum of each CSV file that grows
server      parameters, buffers, method (its state), rounds_trained (by each client), strategy
privacy     clip, calibrated_for, noise_multipliers, steps (the ledger's); or empty. With
            statistics: their noise_multiplier, steps and released scales
clients     the state of `ClientStates`
callbacks   the state of the server's `Hooks`
"""

import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsim.data.rules import DataRules
from fedsim.errors import describe
from fedsim.storage import State, load_state, save_state


def save_checkpoint(path: Path, checkpoint: State) -> None:
    path.parent.mkdir(exist_ok=True)
    save_state(path, checkpoint)


def load_checkpoint(path: Path) -> State:
    checkpoint = load_state(path, _from_format_1)
    if "method" not in (server := checkpoint["server"]):  # it was kept among the buffers
        server["method"] = _under("method/", server["buffers"])
        server["buffers"] = {n: b for n, b in server["buffers"].items() if n[:7] != "method/"}
    return checkpoint


def stored_rules(path: Path) -> DataRules | None:
    """Of the run whose checkpoint is at `path`, if there is one. Its data needs them first."""
    if not path.exists():
        return None
    return DataRules(load_checkpoint(path)["identity"].get("data_rules", DataRules.POSITIONAL))


def stored_scales(path: Path) -> dict[str, Any] | None:
    """The noised scales that the run at `path` released, if it did. Its data needs them first."""
    return load_checkpoint(path)["privacy"].get("statistics", {}).get("scales") or None


def _from_format_1(header: dict[str, Any], tensors: dict[str, Tensor]) -> State:
    privacy = {name: tensor.numpy() for name, tensor in _under("privacy/", tensors).items()}
    packed = tensors.get("callbacks")
    return {
        **{key: header[key] for key in ("identity", "progress", "tables")},
        "server": {
            "parameters": tensors["parameters"],
            "buffers": _under("buffers/", tensors),
            "rounds_trained": tensors["rounds_trained"].numpy(),
            "strategy": {
                "tree": header["strategy"],
                "tensors": _under("strategy/", tensors),
                "unsaved": header["unsaved"],
            },
        },
        "privacy": header["privacy"] | privacy if privacy else {},
        "clients": clients_from_format_1(_under("clients/", tensors)),
        "callbacks": {"is_stopping": False, "callbacks": {}} if packed is None else _unpack(packed),
    }


def clients_from_format_1(tensors: dict[str, Tensor]) -> State:
    """It kept them under `{client}/{owner}/{name}`."""
    states: State = {}
    for key, tensor in tensors.items():
        client, owner, name = key.split("/", 2)
        state = states.setdefault(int(client), {}).setdefault(owner, {})
        state.update(_unpack(tensor) if owner == "callbacks" else {name: tensor})
    return {"each": states, "clients": [], "rows": {}}


def _unpack(packed: Tensor) -> State:
    """Format 1 kept callbacks' state as the bytes of a torch file."""
    try:
        return torch.load(io.BytesIO(packed.numpy().tobytes()), weights_only=True)
    except Exception as error:  # which one depends on where the damage is
        raise ValueError(f"the callbacks' state cannot be loaded ({describe(error)})") from error


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
