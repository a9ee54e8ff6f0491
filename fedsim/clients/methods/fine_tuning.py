"""Each client tunes the shared model on its own rows before it is scored."""

import math
from dataclasses import dataclass

from fedsim.clients.methods.method import ClientView, Method, Steps, Training
from fedsim.errors import InputError


@dataclass(frozen=True)
class FineTune(Method):
    """The tuned model is never sent, so the federation trains as it would without this."""

    epochs: int = 1
    lr: float | None = None  # by default, the round's

    def __post_init__(self) -> None:
        if type(self.epochs) is not int or self.epochs < 1:
            raise InputError(f"epochs should be 1 or more, not {self.epochs!r}")
        if self.lr is not None and not (type(self.lr) in (int, float) and 0 < self.lr < math.inf):
            raise InputError(f"lr should be a number above 0, not {self.lr!r}")

    def personalize(self, client: ClientView) -> Steps:
        return (yield Training(client.received, epochs=self.epochs, lr=self.lr))
