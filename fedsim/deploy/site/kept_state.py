"""What a site's client method, callbacks and compression keep from one round to the next.

`turn` counts the site's updates that the server has used. The server states it, and the site goes
on from that turn's state, so a round that was lost leaves no trace.
"""

from pathlib import Path

from fedsim.clients.states import ClientStates
from fedsim.deploy.protocol import Refusal
from fedsim.results.checkpoint import clients_from_format_1
from fedsim.storage import State, load_state, save_state


def save(folder: Path, turn: int, states: ClientStates) -> None:
    save_state(_file(folder, turn), states.state_dict())
    _file(folder, turn - 2).unlink(missing_ok=True)


def load(folder: Path, turn: int) -> State:
    """For `ClientStates.load_state_dict`."""
    if not turn:
        return ClientStates().state_dict()
    if not (path := _file(folder, turn)).exists():
        raise Refusal("it has lost the state that it kept for this run")
    return load_state(path, lambda _, tensors: clients_from_format_1(tensors))


def _file(folder: Path, turn: int) -> Path:
    return folder / f"state-{turn}.safetensors"
