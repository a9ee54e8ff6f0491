"""From the `[data]` table, or a caller's data sets, to a federation."""

import logging
from pathlib import Path
from typing import Any

import torch

from fedsim.data import functions
from fedsim.data.datasets import from_datasets
from fedsim.data.description import describe_source
from fedsim.data.federation import Federation
from fedsim.data.source import Source
from fedsim.data.sources import SOURCES, load_source
from fedsim.data.split import NATURAL, federate
from fedsim.data.tables import is_table, load_table
from fedsim.errors import InputError
from fedsim.experiment.data import DataSettings
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.simulation.objects import Objects
from fedsim.user_code import split_reference

logger = logging.getLogger(__name__)

DEFAULT_CLIENTS = 10


def load_federation(
    data: DataSettings, objects: Objects, seed: int, device: torch.device
) -> tuple[Federation, dict[str, Any]]:
    """The federation, and the settings that its source decided."""
    source = _load(data, objects, seed)
    partition = data.partition or ("iid" if source.client_names is None else NATURAL)
    clients = data.clients or DEFAULT_CLIENTS
    settings = {"alpha", "shards_per_client", "normalize", "test_fraction", "validation_fraction"}
    federation = federate(
        source,
        clients=clients,
        partition=partition,
        seed=seed,
        device=device,
        **data.model_dump(include=settings),
    )
    used = {
        "clients": data.clients == federation.train.num_clients,
        "folder": objects.clients is None,
        "alpha": partition in ("dirichlet", "quantity"),
        "shards_per_client": partition == "shards",
        "test_fraction": not source.test_rows,
        "validation_fraction": not source.validation_rows,
    }
    for key, is_used in used.items():
        if not is_used and getattr(data, key) != DataSettings.model_fields[key].default:
            logger.warning("data.%s has no effect with this source and partition.", key)
    return federation, {
        "data.source": data.source if objects.clients is None else FROM_PYTHON,
        "data.clients": federation.train.num_clients,
        "data.partition": partition,
    }


def _load(data: DataSettings, objects: Objects, seed: int) -> Source:
    if objects.clients is not None:
        splits = {"train": objects.clients, "test": objects.test}
        source = _from_splits(splits, data, seed, objects.sample_weights)
    elif objects.test is not None or objects.sample_weights is not None:
        raise InputError("A test set or sample weights can be passed only together with clients.")
    elif data.source == FROM_PYTHON:
        raise InputError("data.source: it was Python objects. Pass them to fedsim.simulate again.")
    elif data.source is None:
        raise InputError(f"data.source: this key is required. Choose from: {', '.join(SOURCES)}.")
    elif split_reference(data.source):
        splits = functions.splits_of(functions.call(data.source, "data.source", seed))
        source = _from_splits(splits, data, seed)
    elif is_table(data.source):
        return load_table(data.source, data)  # which says for itself what it read
    else:
        source = load_source(data.source, Path(data.folder) if data.folder else None)
    logger.info("%s", describe_source(source))
    return source


def _from_splits(
    splits: dict[str, Any], data: DataSettings, seed: int, weights: Any = None
) -> Source:
    for split, reference in {"validation": data.validation, "test": data.test}.items():
        if reference and splits.get(split) is not None:
            raise InputError(f"data.{split}: the source has a {split} set already. Remove one.")
        if reference:
            splits[split] = functions.call(reference, f"data.{split}", seed)
    return from_datasets(
        splits["train"],
        splits.get("test"),
        seed,
        validation=splits.get("validation"),
        weights=weights,
        num_classes=data.num_classes,
    )
