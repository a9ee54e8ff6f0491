"""From the `[data]` table, or a caller's data sets, to a federation."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from fedsim.data.federation import Federation
from fedsim.data.sources import SOURCES, load_source
from fedsim.data.split import federate, federate_datasets
from fedsim.errors import InputError
from fedsim.experiment.schema import FROM_PYTHON, Experiment

logger = logging.getLogger(__name__)


def load_federation(
    experiment: Experiment,
    clients: Sequence[Dataset] | None,
    test: Dataset | None,
    device: torch.device,
) -> Federation:
    data = experiment.data
    shared: dict[str, Any] = data.model_dump(include={"test_fraction", "validation_fraction"})
    shared |= {"seed": experiment.seed, "device": device}
    if clients is not None:
        idle = ["folder", "normalize", "partition", "alpha", "shards_per_client"]
        idle += ["clients"] * (data.clients != len(clients))
        _warn_idle(experiment, idle + ["test_fraction"] * (test is not None))
        return federate_datasets(clients, test, **shared)
    if test is not None:
        raise InputError("A test set can be passed only together with clients.")
    if data.source == FROM_PYTHON:
        raise InputError("data.source: it was Python objects. Pass them to fedsim.simulate again.")
    if data.source is None:
        raise InputError(f"data.source: this key is required. Choose from: {', '.join(SOURCES)}.")

    source = load_source(data.source, Path(data.folder) if data.folder else None)
    used = {
        "alpha": data.partition in ("dirichlet", "quantity"),
        "shards_per_client": data.partition == "shards",
        "test_fraction": not source.test_rows,
    }
    _warn_idle(experiment, [key for key, is_used in used.items() if not is_used])
    division = {"clients", "partition", "alpha", "shards_per_client", "normalize"}
    return federate(source, **data.model_dump(include=division), **shared)


def _warn_idle(experiment: Experiment, keys: list[str]) -> None:
    for key in keys:
        if getattr(experiment.data, key) != type(experiment.data).model_fields[key].default:
            logger.warning("data.%s has no effect with this source and partition.", key)


def with_input_type(federation: Federation, dtype: torch.dtype) -> Federation:
    x = federation.train.x.to(dtype)
    parts = {name: getattr(federation, name) for name in ("train", "test", "validation")}
    return replace(federation, **{n: replace(part, x=x) for n, part in parts.items() if part})
