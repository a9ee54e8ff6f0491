"""What a run minimises, and what it reports of a model's predictions."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsim.data.checks import IGNORED
from fedsim.data.federation import Target
from fedsim.learning.batches import Criterion, Metric, example_losses
from fedsim.tensors import widened
from fedsim.vmap.program import is_row_wise


@dataclass(frozen=True)
class Objective:
    target: Target
    criterion: Criterion
    metric: Metric | None = None  # the user's own, with a value for each example
    has_auc: bool = True  # which needs all the scores in memory at once

    @property
    def metrics(self) -> tuple[str, ...]:
        """Their names, as in the columns `test_{name}`. Loss and accuracy always have a column."""
        names = ["loss", "accuracy"]
        if self.target.kind == "class":
            names += ["auc", "f1", *["top5_accuracy"] * (self.target.outputs > 5)]
        if self.target.kind == "number":
            names += ["rmse", "r2"]
        return (*names, *["metric"] * (self.metric is not None))

    def measure(self, prediction: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Values for each example, from which `Scores` works out the metrics."""
        values = {"loss": widened(example_losses(self.criterion, prediction, y))}
        if self.target.kind == "class":
            values |= self._of_classes(widened(prediction), y)
        elif self.target.kind == "tokens":
            values |= self._of_tokens(prediction, y, values["loss"])
        else:
            values |= {"y": y.reshape(len(y), -1), "error": (prediction.reshape(y.shape) - y)}
        if self.metric:
            own = self.own_metric(prediction, y)
            values["metric"] = widened(own).reshape(len(y), -1).mean(dim=1)
        return values

    def own_metric(self, prediction: Tensor, y: Tensor) -> Tensor:
        """It sees numbers in their original units."""
        assert self.metric is not None
        if self.target.kind == "number":
            scale, shift = self.target.scale, self.target.shift
            prediction, y = prediction.reshape(y.shape) * scale + shift, y * scale + shift
        return torch.as_tensor(self.metric(prediction, y))

    def _of_classes(self, scores: Tensor, y: Tensor) -> dict[str, Tensor]:
        classes, predicted = self.target.outputs, scores.argmax(dim=1)
        values = {"accuracy": predicted == y, "label": y, "predicted": predicted}
        if classes > 5:
            best = scores.topk(5, dim=1, sorted=False).indices
            values["top5_accuracy"] = (best == y.unsqueeze(1)).any(dim=1)
        if self.has_auc and classes == 2:  # unlike a probability, this never rounds to a tie
            values["confidence"] = (scores[:, 1:2] - scores[:, :1]).float()
        elif self.has_auc:
            values["confidence"] = scores.log_softmax(dim=1)[:, :classes].float()
        return values

    def _of_tokens(self, scores: Tensor, y: Tensor, losses: Tensor) -> dict[str, Tensor]:
        tokens = (y != IGNORED).sum(dim=1)
        values = {"tokens": tokens, "right_tokens": (scores.argmax(dim=2) == y).sum(dim=1)}
        if self.criterion is token_loss:
            values["token_loss"] = losses * tokens
        return values


def criterion_for(target: Target, own: Criterion | None) -> Criterion:
    if target.kind == "number":
        return _ShapedLikeLabels(nn.MSELoss(reduction="none") if own is None else own)
    if own is not None:
        return own
    return token_loss if target.kind == "tokens" else nn.CrossEntropyLoss(reduction="none")


def token_loss(scores: Tensor, y: Tensor) -> Tensor:
    """Each example's mean cross-entropy over the tokens that count. With none, it is zero."""
    losses = F.cross_entropy(scores.flatten(0, 1), y.flatten(), reduction="none").view_as(y)
    return losses.sum(dim=1) / (y != IGNORED).sum(dim=1).clamp(min=1)


vars(token_loss)["_is_row_wise"] = True


class _ShapedLikeLabels(nn.Module):
    """Or predictions `[B, 1]` would broadcast against labels `[B]`."""

    def __init__(self, criterion: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.criterion = criterion
        self._is_row_wise = is_row_wise(criterion)

    def forward(self, prediction: Tensor, y: Tensor) -> Tensor:
        return self.criterion(prediction.reshape(y.shape), y.to(prediction.dtype))
