"""Scoring a model on held-out rows: overall and for each client."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fedsim.data.federation import ClientData, Indices
from fedsim.server.objective import Objective

_BATCH_SIZE = 500


@dataclass(frozen=True)
class Scores:
    data: ClientData
    objective: Objective
    values: dict[str, np.ndarray]  # what the objective measured, for each of data.rows

    def overall(self) -> dict[str, float]:
        return {name: float(self.values[name].mean()) for name in self.objective.metrics}

    def by_client(self) -> dict[str, np.ndarray]:
        """NaN where a client has no rows."""
        return {name: self._client_means(self.values[name]) for name in self.objective.metrics}

    def accuracy_by_class(self) -> dict[str, float | None]:
        classes, labels = self.objective.target.classes, self.values["label"].astype(np.int64)
        counts, hits = (
            np.bincount(labels, w, len(classes)).tolist() for w in (None, self.values["accuracy"])
        )
        return {
            name: h / n if n else None for name, h, n in zip(classes, hits, counts, strict=True)
        }

    def _client_means(self, values: np.ndarray) -> np.ndarray:
        sizes, owners = self.data.sizes, self.data.owners
        totals = np.bincount(owners, values[: len(owners)], minlength=len(sizes))
        return np.divide(totals, sizes, out=np.full(len(sizes), np.nan), where=sizes > 0)


@torch.no_grad()
def score(
    data: ClientData, objective: Objective, parts: Iterable[tuple[nn.Module, Indices]]
) -> Scores:
    """Each part is a model, and the places in `data.rows` that it scores. They cover all places."""
    batches, order = [], []
    for model, places in parts:
        model.eval()
        order.append(places)
        for first in range(0, len(places), _BATCH_SIZE):
            x, y = data.read(data.rows[places[first : first + _BATCH_SIZE]])
            batches.append(objective.measure(model(x), y))
    restore = np.argsort(np.concatenate(order))
    values = {
        name: torch.cat([batch[name] for batch in batches]).cpu().double().numpy()[restore]
        for name in batches[0]
    }
    return Scores(data, objective, values)
