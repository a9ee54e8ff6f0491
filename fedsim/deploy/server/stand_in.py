"""Made-up rows, as many as the sites say that they have. The server prepares its run on them."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fedsim.data.examples import widen
from fedsim.data.federation import ClientData, Federation
from fedsim.deploy.outline import SPLITS, Form, Outline
from fedsim.experiment.data import DataSettings
from fedsim.inputs import Inputs, each_input
from fedsim.simulation.objects import Objects
from fedsim.simulation.preparation import Setup

_ROWS = 8


def load_stand_in(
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
    examples = _invent(outline).to(device)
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
    )
    return federation, {}


def as_known(setup: Setup, app: Path) -> Setup:
    """With the schema, and without the made-up labels, which would be counted as the sites'."""
    federation, file = setup.federation, app / "schema.json"
    examples = replace(cast(_Invented, federation.train.examples), labels=None)
    train = replace(federation.train, examples=examples)
    schema = json.loads(file.read_bytes()) if file.exists() else None
    return replace(setup, federation=replace(federation, train=train, schema=schema))


def _invent(outline: Outline) -> "_Invented":
    source = torch.Generator().manual_seed(0)

    def zeros(form: Form) -> Tensor:
        return torch.zeros(_ROWS, *form.shape, dtype=getattr(torch, form.dtype))

    def invented(form: Form) -> Tensor:
        like = zeros(form)
        values = torch.rand(like.shape, generator=source)
        return (values if like.is_floating_point() else values > 0.25).to(like.dtype)

    forms, y = outline.inputs, zeros(outline.label)
    x = invented(forms) if isinstance(forms, Form) else {k: invented(forms[k]) for k in forms}
    return _Invented(x, y, y[:1])


@dataclass(frozen=True)
class _Invented:
    """Gives the same few examples, whichever rows are asked for. Nothing trains on them."""

    x: Inputs
    y: Tensor
    labels: Tensor | None

    def __len__(self) -> int:
        return 1

    @property
    def device(self) -> torch.device:
        return self.y.device

    def take(self, rows: Tensor) -> tuple[Inputs, Tensor]:
        places = torch.arange(len(rows)) % len(self.y)
        return each_input(lambda tensor: tensor[places], self.x), self.y[places]

    def to(self, device: torch.device) -> "_Invented":
        return replace(self, x=each_input(lambda t: t.to(device), self.x), y=self.y.to(device))

    def widened(self) -> "_Invented":
        return replace(self, x=each_input(widen, self.x), y=widen(self.y))

    def digest(self) -> bytes:
        return b""
