"""Made-up examples of the agreed form, on which a party tries the model in place of real rows."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedsim.data.examples import widen
from fedsim.deploy.outline import Form, Outline
from fedsim.inputs import Inputs, each_input, made_up

_ROWS = _TOKENS = 8


def placeholder(outline: Outline) -> "Placeholder":
    source = torch.Generator().manual_seed(0)

    def zeros(form: Form) -> Tensor:
        shape = (_TOKENS if size == -1 else size for size in form.shape)
        return torch.zeros(_ROWS, *shape, dtype=getattr(torch, form.dtype))

    def invented(form: Form) -> Tensor:
        return made_up(zeros(form), source)

    forms, y = outline.inputs, zeros(outline.label)
    x = invented(forms) if isinstance(forms, Form) else {k: invented(forms[k]) for k in forms}
    return Placeholder(x, y, y[:1], _TOKENS if outline.is_ragged else None)


@dataclass(frozen=True)
class Placeholder:
    """Gives the same few examples, whichever rows are asked for. Nothing trains on them."""

    x: Inputs
    y: Tensor
    labels: Tensor | None
    longest: int | None = None

    def __len__(self) -> int:
        return 1

    @property
    def device(self) -> torch.device:
        return self.y.device

    def take(self, rows: Tensor) -> tuple[Inputs, Tensor]:
        places = torch.arange(len(rows)) % len(self.y)
        return each_input(lambda tensor: tensor[places], self.x), self.y[places]

    def to(self, device: torch.device) -> "Placeholder":
        return replace(self, x=each_input(lambda t: t.to(device), self.x), y=self.y.to(device))

    def widened(self) -> "Placeholder":
        return replace(self, x=each_input(widen, self.x), y=widen(self.y))

    def digest(self) -> bytes:
        return b""
