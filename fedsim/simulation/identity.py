"""What makes a run the run that it is, and so what `--resume` may not change."""

import hashlib
import json
import logging
import re
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.experiment.loader import CODE_KEYS, PATH_KEYS
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.preparation.setup import Setup
from fedsim.tensors import raw_bytes
from fedsim.user_code import code_digest, split_reference

logger = logging.getLogger(__name__)

CHUNK = "chunk size in MiB"

_MAY_RISE = ("rounds", "privacy.epsilon")
_MAY_CHANGE = ("device", "chunk_megabytes", "kernels")  # they are part of the arithmetic
_NOT_IDENTITY: Any = {
    "arms": True,
    "compare": True,
    "deploy": True,
    "save_frozen": True,
    "client": {"on_error"},
    "privacy": {"calibrated_for"},
}


def identify(setup: Setup) -> dict[str, Any]:
    settings = dict(_dotted(setup.experiment.model_dump(mode="json", exclude=_NOT_IDENTITY)))
    code = {}
    for key, value in settings.items():
        if not isinstance(value, str):
            continue
        is_code = re.sub(r"(\.\d+)?\.name$", "", key) in CODE_KEYS and split_reference(value)
        if is_code:
            code[key] = code_digest(value)
        # Files are known by their contents, so that a run can resume after they have moved.
        if is_code or key in (*PATH_KEYS, "data.source"):
            settings[key] = Path(value).name
    learner = setup.server.learner
    identity = {
        "settings": settings,
        "contents": {  # checkpoints hold these words, so they may not change
            **{f"the code that {key} names": digest for key, digest in code.items()},
            "the data": setup.federation.fingerprint,
            "the weighting of rows": _digest(setup.federation.train.weights),
            "the model's layout or frozen parameters": model_digest(learner.model),
            "the strategy's class": setup.server.strategy.name,
        },
        "data_rules": setup.data_rules,
        "arithmetic": {
            "device": str(learner.device),
            "engine": setup.engine_name,
            "choice of kernels": setup.experiment.kernels,
            CHUNK: setup.clients.engines.chunk_megabytes,
            "number of threads": torch.get_num_threads(),
            "number of ranks": setup.server.backend.ranks,
            "torch version": str(torch.__version__),
        },
    }
    return json.loads(json.dumps(identity))  # as a checkpoint will give it back


def arithmetic(identity: dict[str, Any]) -> dict[str, Any]:
    """Some checkpoints have the chunk's size only among their settings."""
    return {CHUNK: identity["settings"].get("chunk_megabytes"), **identity["arithmetic"]}


def check_same_run(
    old: dict[str, Any], new: dict[str, Any], asked: Experiment, folder: Path
) -> None:
    changes = changed_settings(old["settings"], new["settings"], asked, _MAY_RISE)
    # Other settings would explain other contents, so those are named only on their own.
    changes = changes or changed_contents(old["contents"], new["contents"])
    if changes:
        raise InputError(
            f"{folder} cannot resume: {'; '.join(changes)}. Only rounds and privacy.epsilon may "
            "rise, and the device's settings change. Put it back, or choose another --out."
        )
    for what, before in arithmetic(old).items():
        if (after := new["arithmetic"][what]) != before:
            logger.warning(
                "The %s was %s and is now %s, so the result will differ from an unbroken run's: "
                "by rounding, and in what a device draws at random.",
                *(what, before, after),
            )


def changed_settings(
    was: Mapping[str, Any], now: Mapping[str, Any], asked: Experiment, may_rise: Container[str] = ()
) -> list[str]:
    """In words. `now` is `asked` by dotted key, with every default filled in.

    A later fedsim, or a later Flower, may bring keys that `was` lacks. They are read as having had
    their defaults, so a default must keep the behaviour from before its key.
    """
    chosen = dict(_dotted(asked.model_dump(exclude_defaults=True)))

    def is_new_default(key: str) -> bool:
        is_known = any(f"{key}.".startswith(f"{known}.") for known in was)  # or its table was unset
        return not (is_known or key in chosen or now[key] == FROM_PYTHON)

    return [
        f"{key} was {was.get(key)!r} and is now {now.get(key)!r}"
        for key in sorted(was.keys() | now.keys())
        if was.get(key) != now.get(key)
        and key not in _MAY_CHANGE
        and not is_new_default(key)
        and not (key in may_rise and _rose(was.get(key), now.get(key)))
    ]


def changed_contents(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [f"{what} has changed" for what in was if was[what] != now.get(what)]


def _rose(before: float | None, after: float | None) -> bool:
    return before is not None and after is not None and after > before


def _dotted(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{key}.")
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            yield from _dotted(dict(enumerate(value)), f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _digest(tensor: torch.Tensor | None) -> str | None:
    return None if tensor is None else hashlib.sha256(raw_bytes(tensor)).hexdigest()


def model_digest(model: nn.Module) -> str:
    """The checkpoint holds no frozen parameters, so the factory must give the same ones again."""
    digest = hashlib.sha256()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        if isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
            digest.update(raw_bytes(tensor))
    return digest.hexdigest()
