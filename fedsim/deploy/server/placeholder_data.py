"""Made-up rows, as many as the sites say that they have. The server prepares its run on them."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from fedsim.data.federation import ClientData, Federation
from fedsim.data.tables.schema import read_schema
from fedsim.deploy.outline import SPLITS, Outline
from fedsim.deploy.placeholder import Placeholder, placeholder
from fedsim.deploy.scales import AgreedScales
from fedsim.experiment import Experiment
from fedsim.experiment.settings import DataSettings
from fedsim.files import parse_json
from fedsim.preparation.objects import Objects


def load_placeholders(
    outline: Outline,
    disclosed: dict[str, list[int]],
    data: DataSettings,
    objects: Objects,
    seed: int,
    device: torch.device,
) -> tuple[Federation, dict[str, Any]]:
    """Where sizes are secret, a site counts as one example, as its update does."""
    ones, zeros = ([count] * len(outline.sites) for count in (1, 0))
    sizes = {"train": ones, "test": zeros, "validation": zeros} | disclosed
    sizes |= dict.fromkeys(outline.at_server, ones)
    examples = placeholder(outline).to(device)
    train, test, validation = (
        ClientData(examples, np.broadcast_to(0, sum(counts)), np.cumsum([0, *counts]))
        for counts in (sizes[split] for split in SPLITS)
    )
    held_out = [part if len(part.rows) else None for part in (test, validation)]
    fingerprint = hashlib.sha256(f"{outline.model_dump_json()} {sizes}".encode()).hexdigest()
    federation = Federation(
        *(train, held_out[0], held_out[1], outline.target, fingerprint, outline.sites),
        separate=frozenset(outline.at_server),
        public=frozenset(outline.public),
        open_scales=AgreedScales(read_schema(Path(data.schema))) if data.schema else None,
    )
    return federation, {}


def as_known(federation: Federation, app: Path) -> Federation:
    """With the schema, and without the made-up labels, which would be counted as the sites'."""
    file = app / "schema.json"
    examples = replace(cast(Placeholder, federation.train.examples), labels=None)
    train = replace(federation.train, examples=examples)
    schema = federation.schema or (parse_json(file.read_bytes()) if file.exists() else None)
    return replace(federation, train=train, schema=schema)


def before_scales(experiment: Experiment) -> Objects:
    """For preparing a run whose scales the sites have not been asked for yet."""
    schema = experiment.data.schema
    names = AgreedScales(read_schema(Path(schema))).names if schema else []
    return Objects(stored_scales=dict.fromkeys(names))
