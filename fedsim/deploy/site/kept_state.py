"""What a site's client method and callbacks keep from one round to the next.

`turn` counts the site's updates that the server has used. The server states it, and the site goes
on from that turn's state, so a round that was lost leaves no trace.
"""

from pathlib import Path

import safetensors.torch

from fedsim.clients.states import ClientStates
from fedsim.deploy.formats import check_format
from fedsim.deploy.protocol import Refusal
from fedsim.files import write_atomically

FORMAT = 1


def save(folder: Path, turn: int, states: ClientStates) -> None:
    content = safetensors.torch.save(states.to_tensors(), {"format": str(FORMAT)})
    write_atomically(_file(folder, turn), content)
    _file(folder, turn - 2).unlink(missing_ok=True)


def load(folder: Path, turn: int) -> ClientStates:
    if not (path := _file(folder, turn)).exists():
        raise Refusal("it has lost the state that it kept for this run")
    with safetensors.safe_open(path, "pt") as file:
        stated = (file.metadata() or {}).get("format", "")
    check_format(path, {"format": int(stated) if stated.isdecimal() else None}, FORMAT)
    return ClientStates.from_tensors(safetensors.torch.load(path.read_bytes()))


def _file(folder: Path, turn: int) -> Path:
    return folder / f"state-{turn}.safetensors"
