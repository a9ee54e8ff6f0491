"""From `client.compression` to the transform that does it."""

from typing import Any

import torch
from torch import Tensor

from fedsim.clients.states import ClientStates
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.preparation.naming import instance
from fedsim.randomness import seeded_globals, stream
from fedsim.rounds import compressors
from fedsim.rounds.compression import Compression
from fedsim.rounds.compressors import Compressor, OwnCompressor
from fedsim.user_code import describe_located

KEY = "client.compression"


def make_compressor(experiment: Experiment) -> tuple[Compressor | None, dict[str, Any] | None]:
    """And its table, with the defaults filled in."""
    if (named := experiment.client.compression) is None:
        return None, None
    # Seeded, so that a server and its sites draw the same sketch or projection.
    with seeded_globals(stream(experiment.seed, "compressor"), torch.device("cpu")):
        made, table = instance(named, KEY, compressors.BUILT_IN)
    for name in ("encode", "decode"):
        if not callable(getattr(made, name, None)):
            raise InputError(f"{KEY}: {type(made).__name__} has no method {name}.")
    compressor = made if isinstance(made, Compressor) else OwnCompressor(made)
    if type(given := compressor.error_feedback) is not bool:
        raise InputError(f"{KEY}: error_feedback should be true or false, not {given!r}.")
    return compressor, table


def build_compression(
    experiment: Experiment, compressor: Compressor, like: Tensor, states: ClientStates
) -> Compression:
    is_secure = experiment.privacy and experiment.privacy.secure
    try:
        return Compression(compressor, like, states, None if is_secure else experiment.seed)
    except Exception as error:
        raise InputError(f"{KEY}: in a trial, it raised {describe_located(error)}") from error
