"""What a run minimises, and what it reports of a model's predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsim.data.checks import IGNORED, mask_labels
from fedsim.data.federation import Target
from fedsim.evaluation.calling import Convention
from fedsim.learning.batches import Criterion, Metric, example_losses
from fedsim.tensors import widened
from fedsim.vmap.program import is_row_wise

_PLAIN = Convention()
_METRICS = {
    "class": ("auc", "f1"),
    "labels": ("auc", "f1", "micro_f1", "exact_match"),
    "number": ("rmse", "r2"),
    "image": ("rmse", "psnr"),
    "tokens": ("perplexity",),
    "pixels": ("iou", "dice"),
}
_LEAST_SQUARED_ERROR = 1e-10  # or one perfect image would make the mean PSNR infinite


@dataclass(frozen=True)
class Objective:
    target: Target
    criterion: Criterion
    metric: Metric | None = None  # the user's own, with a value for each example
    has_auc: bool = True  # which needs all the scores in memory at once
    convention: Convention = _PLAIN
    cutoff: float = 0.0  # the log odds above which a label, or the second of two classes, is chosen

    @property
    def metrics(self) -> tuple[str, ...]:
        """Their names, as in the columns `test_{name}`. Loss and accuracy always have a column."""
        has_top5 = self.target.kind == "class" and self.target.outputs > 5
        optional = ["top5_accuracy"] * has_top5 + ["metric"] * (self.metric is not None)
        return ("loss", "accuracy", *_METRICS[self.target.kind], *optional)

    def measure(self, prediction: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Values for each example, from which `Scores` works out the metrics."""
        values = getattr(self, f"_of_{self.target.kind}")(
            *paired(self.target, self.convention, widened(prediction), y)
        )
        if "loss" not in values:
            values["loss"] = widened(example_losses(self.criterion, prediction, y))
        if self.metric:
            own = self.own_metric(prediction, y)
            values["metric"] = widened(own).reshape(len(y), -1).mean(dim=1)
        return values

    def own_metric(self, prediction: Tensor, y: Tensor) -> Tensor:
        """It sees numbers in their original units."""
        assert self.metric is not None
        prediction, y = _paired_for_own(self.target, self.convention, prediction, y)
        if self.target.kind == "number":
            scale, shift = self.target.scale, self.target.shift
            prediction, y = prediction * scale + shift, y * scale + shift
        return torch.as_tensor(self.metric(prediction, y))

    def _of_class(self, scores: Tensor, y: Tensor) -> dict[str, Tensor]:
        classes, predicted = self.target.outputs, scores.argmax(dim=1)
        if self.cutoff:
            predicted = (scores[:, 1] - scores[:, 0] > self.cutoff).long()
        values = {"accuracy": predicted == y, "label": y, "predicted": predicted}
        if classes > 5:
            best = scores.topk(5, dim=1, sorted=False).indices
            values["top5_accuracy"] = (best == y.unsqueeze(1)).any(dim=1)
        if self.has_auc and classes == 2:  # unlike a probability, this never rounds to a tie
            values["confidence"] = (scores[:, 1:2] - scores[:, :1]).float()
        elif self.has_auc:
            values["confidence"] = scores.log_softmax(dim=1)[:, :classes].float()
        return values

    def _of_labels(self, scores: Tensor, y: Tensor) -> dict[str, Tensor]:
        labelled, predicted = y >= 0.5, scores > self.cutoff
        is_right = labelled == predicted
        values = {"accuracy": is_right.to(scores.dtype).mean(dim=1), "exact_match": is_right.all(1)}
        values |= {"labelled": labelled, "predicted": predicted, "right": labelled & predicted}
        return values | ({"confidence": scores.float()} if self.has_auc else {})

    def _of_number(self, prediction: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {"y": y.reshape(len(y), -1), "error": prediction - y}

    def _of_image(self, prediction: Tensor, y: Tensor) -> dict[str, Tensor]:
        errors = (prediction - y).square().flatten(1).mean(dim=1)
        return {"mse": errors, "psnr": -10 * errors.clamp(min=_LEAST_SQUARED_ERROR).log10()}

    def _of_tokens(self, scores: Tensor, y: Tensor) -> dict[str, Tensor]:
        return self._of_places(_token_sums(scores, y), scores.argmax(dim=2), y)

    def _of_pixels(self, scores: Tensor, y: Tensor) -> dict[str, Tensor]:
        classes, predicted, sums = self.target.outputs, scores.argmax(dim=1), _pixel_sums(scores, y)
        predicted, y = predicted.flatten(1), y.flatten(1)

        def by_class(labels: Tensor, counts: Tensor) -> Tensor:
            bins = labels.clamp(max=classes).where(counts, classes)  # the last is for the rest
            return y.new_zeros(len(y), classes + 1).scatter_add_(1, bins, counts.long())[:, :-1]

        return self._of_places(sums, predicted, y) | {
            "labelled": by_class(y, y != IGNORED),
            "predicted": by_class(predicted, y != IGNORED),
            "right": by_class(y, predicted == y),
        }

    def _of_places(self, sums: Tensor, predicted: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Of tokens or pixels. `sums` has each example's total cross-entropy."""
        counts = (y != IGNORED).sum(dim=1)
        values = {"tokens": counts, "right_tokens": (predicted == y).sum(dim=1)}
        if getattr(self.criterion, "criterion", None) in _BY_PLACE:
            return values | {"token_loss": sums, "loss": sums / counts.clamp(min=1)}
        return values | {"entropy": sums}


def prediction_shape(target: Target, y: Tensor) -> tuple[int, ...]:
    """As a loss is given it."""
    if target.kind == "pixels":
        return (len(y), target.outputs, *mask_labels(y, target.outputs).shape[1:])
    return (*y.shape, target.outputs) if target.kind in ("class", "tokens") else tuple(y.shape)


def paired(
    target: Target, convention: Convention, prediction: Tensor, y: Tensor
) -> tuple[Tensor, Tensor]:
    """Each prediction beside the label that it is for."""
    if target.kind == "pixels":
        return prediction, mask_labels(y, target.outputs)
    if target.kind in ("class", "tokens"):
        return prediction, F.pad(y[:, 1:], (0, 1), value=IGNORED) if convention.is_causal else y
    # Or predictions `[B, 1]` would broadcast against labels `[B]`.
    return prediction.reshape(y.shape), y.to(prediction.dtype)


def _paired_for_own(
    target: Target, convention: Convention, prediction: Tensor, y: Tensor
) -> tuple[Tensor, Tensor]:
    """A user's function gets the one score of a model that gives one, as binary losses expect."""
    prediction, y = paired(target, convention, prediction, y)
    if convention.has_one_score:
        return prediction.select(2 if target.kind == "tokens" else 1, 1), y.to(prediction.dtype)
    return prediction, y


def criterion_for(
    target: Target, own: Criterion | None, convention: Convention = _PLAIN, is_alone: bool = False
) -> Criterion:
    """With `is_alone`, an example's loss may not depend on the rest of its batch."""
    losses: dict[str, Criterion] = {
        "class": nn.CrossEntropyLoss(reduction="none"),
        "labels": nn.BCEWithLogitsLoss(reduction="none"),
        "tokens": pooled_token_loss if convention.is_hugging_face and not is_alone else token_loss,
        "pixels": pixel_loss,
    }
    usual = losses.get(target.kind, nn.MSELoss(reduction="none"))
    if target.kind == "class" and not convention.has_one_score:
        return usual if own is None else own
    if own is None:
        return _Paired(usual, partial(paired, target, convention))
    return _Paired(own, partial(_paired_for_own, target, convention))


def token_loss(scores: Tensor, y: Tensor) -> Tensor:
    """Each example's mean cross-entropy over the tokens that count. With none, it is zero."""
    return _token_sums(scores, y) / (y != IGNORED).sum(dim=1).clamp(min=1)


def pooled_token_loss(scores: Tensor, y: Tensor) -> Tensor:
    """Its mean is that over all the batch's tokens, which is Hugging Face's loss."""
    return _token_sums(scores, y) * len(y) / (y != IGNORED).sum().clamp(min=1)


def pixel_loss(scores: Tensor, y: Tensor) -> Tensor:
    return _pixel_sums(scores, y) / (y != IGNORED).flatten(1).sum(dim=1).clamp(min=1)


def _token_sums(scores: Tensor, y: Tensor) -> Tensor:
    losses = F.cross_entropy(scores.flatten(0, 1), y.flatten(), reduction="none")
    return losses.view(y.shape).sum(dim=1)


def _pixel_sums(scores: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(scores, y, reduction="none").flatten(1).sum(dim=1)


_BY_PLACE = (token_loss, pooled_token_loss, pixel_loss)
vars(token_loss)["_is_row_wise"] = vars(pixel_loss)["_is_row_wise"] = True


class _Paired(nn.Module):
    def __init__(self, criterion: Criterion, pair: Callable[..., tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.criterion, self._pair = criterion, pair
        self._is_row_wise = is_row_wise(criterion)

    def forward(self, prediction: Tensor, y: Tensor) -> Tensor:
        return self.criterion(*self._pair(prediction, y))
