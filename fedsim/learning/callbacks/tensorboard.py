"""Writing metrics and statistics for TensorBoard."""

import math
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor

from fedsim.errors import InputError
from fedsim.learning.callbacks.hooks import Context, file_path
from fedsim.learning.callbacks.logs import SETS
from fedsim.learning.callbacks.table import under_folder


class TensorBoard:
    """Writes the metrics, and the statistics if there are any, for each epoch or round."""

    def __init__(self, path: Path | str = "tensorboard") -> None:
        if find_spec("tensorboard") is None:
            raise InputError(
                "TensorBoard: the package is not installed. Run: pip install tensorboard"
            )
        self._path = file_path("path", path)
        self._writer: Any = None
        self._client_epochs = 0  # over all its rounds

    def on_fit_begin(self, context: Context) -> None:
        self._close()  # a fit that failed leaves it open

    def on_epoch_end(self, context: Context) -> None:
        if context.client is None:
            self._write(context, context.epoch)
        else:
            self._client_epochs += 1
            self._write(context, self._client_epochs)

    def on_round_end(self, context: Context) -> None:
        self._write(context, context.round)

    def on_fit_end(self, context: Context) -> None:
        self._close()

    def state_dict(self) -> dict[str, Any]:
        return {"client_epochs": self._client_epochs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._client_epochs = state["client_epochs"]

    def _write(self, context: Context, step: int | None) -> None:
        self._writer = self._writer or self._open(context, step)
        for key, value in (context.metrics | (context.statistics or {})).items():
            if key != "round" and isinstance(value, Real | Tensor) and not math.isnan(value):
                name, _, metric = key.partition("_")
                self._writer.add_scalar(f"{metric}/{name}" if name in SETS else key, value, step)
        self._writer.flush()

    def _open(self, context: Context, step: int | None) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        folder = under_folder(self._path, context)
        if context.client is None:  # hides what an earlier try wrote from this step on
            return SummaryWriter(str(folder), purge_step=step)
        # Files of one second are read in no sure order, so a purge could hide a later round.
        return SummaryWriter(str(folder / f"client-{context.client}"))

    def _close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None
