"""What the server and the sites agree on beforehand: who takes part, and how an example looks."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor

from fedsim.data.examples import widen
from fedsim.data.federation import ClientData, Federation, Target
from fedsim.errors import InputError, describe
from fedsim.inputs import Inputs, each_input

OUTLINE = "outline.json"
SPLITS = ("train", "test", "validation")

_INVENTED_ROWS = 8


class Form(BaseModel):
    model_config = ConfigDict(frozen=True)

    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, batch: Tensor) -> Self:
        return cls(shape=batch.shape[1:], dtype=str(batch.dtype).removeprefix("torch."))

    def __repr__(self) -> str:
        return f"{self.shape} of {self.dtype}"

    def zeros(self, rows: int) -> Tensor:
        return torch.zeros(rows, *self.shape, dtype=getattr(torch, self.dtype))


class Outline(BaseModel):
    model_config = ConfigDict(frozen=True)

    format: Literal[1] = 1
    sites: tuple[str, ...]  # in the order of their clients' numbers
    inputs: Form | dict[str, Form]
    label: Form
    target: Target
    at_server: tuple[str, ...]  # of "test" and "validation"; sites hold out the others
    public: tuple[str, ...] = ()  # those of them that hold none of the sites' rows

    @classmethod
    def of(cls, federation: Federation, sites: tuple[str, ...]) -> Self:
        x, y = federation.train.sample(1)
        inputs = Form.of(x) if isinstance(x, Tensor) else {k: Form.of(t) for k, t in x.items()}
        return cls(
            sites=sites,
            inputs=inputs,
            label=Form.of(y),
            target=federation.target,
            at_server=tuple(split for split in SPLITS if split in federation.separate),
            public=tuple(sorted(federation.public)),
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / OUTLINE).read_bytes())
        except (OSError, ValidationError) as error:
            raise InputError(
                f"{folder / OUTLINE} is missing, damaged or too new: {describe(error)}."
            ) from None

    def check(self, federation: Federation, source: str) -> None:
        """A site may lack the last classes: the others then keep their numbers."""
        found, wanted = Outline.of(federation, self.sites), self.target
        kept = found.target.outputs if wanted.kind != "number" else wanted.outputs
        fewer = replace(wanted, outputs=min(kept, wanted.outputs), classes=wanted.classes[:kept])
        for what, own, agreed in (
            ("inputs", found.inputs, self.inputs),
            ("labels", found.label, self.label),
            ("classes", found.target.classes, fewer.classes),
            ("targets", found.target, fewer),
        ):
            if own != agreed:
                raise InputError(
                    f"{source}: its {what} are {own!r}, and the experiment's are {agreed!r}."
                )

    def digest(self, folder: Path) -> str:
        """Of this and the schema beside it, on which the meaning of every input rests."""
        schema = folder / "schema.json"
        content = self.model_dump_json().encode() + (
            schema.read_bytes() if schema.exists() else b""
        )
        return hashlib.sha256(content).hexdigest()

    def stand_in(self, sizes: dict[str, list[int]], device: torch.device) -> Federation:
        """As many rows as the sites say that they have, all made up. The server builds on them."""
        source = torch.Generator().manual_seed(0)

        def invented(form: Form) -> Tensor:
            like = form.zeros(_INVENTED_ROWS)
            values = torch.rand(like.shape, generator=source)
            return (values if like.is_floating_point() else values > 0.25).to(like.dtype)

        forms = self.inputs
        x = invented(forms) if isinstance(forms, Form) else {k: invented(forms[k]) for k in forms}
        y = self.label.zeros(_INVENTED_ROWS)
        examples = Invented(x, y, y[:1]).to(device)
        train, test, validation = (
            ClientData(examples, np.broadcast_to(0, sum(counts)), np.cumsum([0, *counts]))
            for counts in (sizes[split] for split in SPLITS)
        )
        held_out = [data if len(data.rows) else None for data in (test, validation)]
        fingerprint = hashlib.sha256(f"{self.model_dump_json()} {sizes}".encode()).hexdigest()
        return Federation(
            *(train, held_out[0], held_out[1], self.target, fingerprint, self.sites),
            separate=frozenset(self.at_server),
            public=frozenset(self.public),
        )


@dataclass(frozen=True)
class Invented:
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

    def to(self, device: torch.device) -> "Invented":
        return replace(self, x=each_input(lambda t: t.to(device), self.x), y=self.y.to(device))

    def widened(self) -> "Invented":
        return replace(self, x=each_input(widen, self.x), y=widen(self.y))

    def digest(self) -> bytes:
        return b""
