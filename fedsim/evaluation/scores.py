"""Scoring a model on held-out rows: overall and for each client."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import nn

from fedsim.data.federation import ClientData, Indices, Target
from fedsim.evaluation.metrics import Totals, add_up, metrics_of
from fedsim.evaluation.objective import Objective

_BATCH_SIZE = 500
_BATCH_SCORES = 2**24  # a language model gives a score for every word at every place
_CHANNELS = 32
_BLOCK_CELLS = 2**20  # clients times classes, of those whose metrics are worked out together


@dataclass(frozen=True)
class Scores:
    """A metric is NaN where it does not apply or is not defined, as AUC is for a single class."""

    data: ClientData
    objective: Objective
    values: dict[str, np.ndarray]  # what the objective measured, for each of data.rows

    def overall(self) -> dict[str, float]:
        found = metrics_of(self._totals, self.objective)
        return {name: float(value[0]) for name, value in found.items()}

    def totals(self) -> dict[str, list[float]]:
        """What a site sends in place of its rows. `metrics.combine` adds them up."""
        return {name: total.ravel().astype(float).tolist() for name, total in self._totals.items()}

    def by_client(self) -> dict[str, np.ndarray]:
        data, target = self.data, self.objective.target
        outputs = 1 if target.kind in ("tokens", "image") else target.outputs
        holders, step = np.flatnonzero(data.sizes), max(1, _BLOCK_CELLS // outputs)
        found = {name: np.full(data.num_clients, np.nan) for name in self.objective.metrics}
        for first in range(0, len(holders), step):
            block = holders[first : first + step]
            rows = slice(data.offsets[block[0]], data.offsets[block[-1] + 1])
            values = {name: each[rows] for name, each in self.values.items()}
            owners = np.repeat(np.arange(len(block)), data.sizes[block])
            totals = add_up(values, owners, len(block), outputs)
            for name, metric in metrics_of(totals, self.objective).items():
                found[name][block] = metric
        return found

    def accuracy_by_class(self) -> dict[str, float | None] | None:
        if self.objective.target.kind != "class":
            return None
        right, rows = (self._totals[name][0].tolist() for name in ("right", "labelled"))
        classes = zip(self.objective.target.classes, right, rows, strict=True)
        return {name: hits / count if count else None for name, hits, count in classes}

    @cached_property
    def _totals(self) -> Totals:
        everyone = np.zeros(len(self.data.rows), dtype=np.int64)
        return add_up(self.values, everyone, 1, self.objective.target.outputs)


def score(
    data: ClientData, objective: Objective, parts: Iterable[tuple[nn.Module, Indices]]
) -> Scores:
    """Each part is a model, and the places in `data.rows` that it scores. They cover all places."""
    size = min(_BATCH_SIZE, max(1, _BATCH_SCORES // _row_scores(data, objective.target)))
    batches, order = [], []
    for model, places in parts:
        model.eval()
        order.append(places)
        for first in range(0, len(places), size):
            x, y = data.read(data.rows[places[first : first + size]])
            with torch.no_grad():  # but not around `parts`, which may train as it goes
                batches.append(objective.measure(model(objective.convention.prepared(x, y)), y))
    restore = np.argsort(np.concatenate(order))
    values = {
        name: torch.cat([batch[name] for batch in batches]).cpu().numpy()[restore]
        for name in batches[0]
    }
    return Scores(data, objective, values)


def _row_scores(data: ClientData, target: Target) -> int:
    """How many a model gives for one row. Behind each pixel there are more channels, unseen."""
    if target.kind not in ("tokens", "pixels", "image"):
        return target.outputs
    places = data.longest or data.sample(1)[1].numel()
    if target.kind == "tokens":
        return places * target.outputs
    return places * max(_CHANNELS, target.outputs if target.kind == "pixels" else 0)
