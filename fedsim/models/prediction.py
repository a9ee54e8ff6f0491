"""From a classifier's scores to its best guesses."""

from torch import Tensor


def top_classes(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's best class, `[B]`, and its best five in order: all, if there are fewer."""
    best = scores.topk(min(5, scores.shape[1]), dim=1).indices
    return best[:, 0], best
