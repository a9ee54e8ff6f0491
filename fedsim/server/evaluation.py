"""Scoring a model on held-out rows: overall and for each client."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fedsim.data.federation import ClientData
from fedsim.learning.batches import example_losses
from fedsim.learning.learner import Learner

_BATCH_SIZE = 500


@dataclass(frozen=True)
class Scores:
    data: ClientData
    losses: np.ndarray  # for each of data.rows
    hits: np.ndarray

    @property
    def loss(self) -> float:
        return float(self.losses.mean())

    @property
    def accuracy(self) -> float:
        return float(self.hits.mean())

    def by_client(self, values: np.ndarray) -> np.ndarray:
        """Each client's mean of `losses` or `hits`; NaN where it has no rows."""
        sizes, owners = self.data.sizes, self.data.owners
        totals = np.bincount(owners, values[: len(owners)], minlength=len(sizes))
        return np.divide(totals, sizes, out=np.full(len(sizes), np.nan), where=sizes > 0)

    def accuracy_by_class(self, classes: Sequence[str]) -> dict[str, float | None]:
        labels = self.data.y.cpu().numpy()[self.data.rows]
        counts, hits = (np.bincount(labels, w, len(classes)).tolist() for w in (None, self.hits))
        return {
            name: h / n if n else None for name, h, n in zip(classes, hits, counts, strict=True)
        }


@torch.no_grad()
def score(learner: Learner, data: ClientData | None) -> Scores | None:
    if data is None or not len(data.rows):
        return None
    assert learner.criterion is not None
    model = learner.model.eval()
    losses, hits = [], []
    for rows in torch.from_numpy(data.rows).to(learner.device).split(_BATCH_SIZE):
        prediction, y = model(data.x.index_select(0, rows)), data.y[rows]
        losses.append(example_losses(learner.criterion, prediction, y))
        hits.append(prediction.argmax(dim=1) == y)
    return Scores(data, *(torch.cat(parts).cpu().double().numpy() for parts in (losses, hits)))
