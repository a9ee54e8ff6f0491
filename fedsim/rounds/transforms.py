"""What happens to updates before they leave their clients. Those of privacy are in its plans.

A transform turns one stream of chunks into another. It must let go of each chunk before it asks
for the next, or two are in memory at once. `each_chunk` sees to that.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fedsim.clients.engine import Change, Failure, Updates
from fedsim.kernels import float32_products, without_autocast
from fedsim.rounds.records import Assignment
from fedsim.tensors import sent, silenced

Results = Iterator[Updates | Failure]
Transform = Callable[[Assignment, Results], Results]


def each_chunk(change: Callable[[Updates], Updates], results: Results) -> Results:
    def changed(result: Updates | Failure) -> Updates | Failure:
        return change(result) if isinstance(result, Updates) else result

    return map(changed, results)


def scaling(factors: np.ndarray) -> Transform:
    """Multiplies each client's update by its entry in `factors`, as a hostile client might."""

    def transform(assignment: Assignment, results: Results) -> Results:
        like = assignment.start.parameters
        return each_chunk(
            lambda chunk: scaled(chunk, sent(factors[chunk.clients], like.device, like.dtype)),
            results,
        )

    return transform


def scaled(updates: Updates, factors: Tensor) -> Updates:
    """A factor of zero silences even a NaN."""
    return replace(updates, changes=[_Scaled(change, factors) for change in updates.changes])


@dataclass(frozen=True)
class _Scaled:
    change: Change
    factors: Tensor

    def rows(self, part: slice) -> Tensor:
        return self.factors[part, None] * silenced(self.change.rows(part), self.factors[part])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        # In full precision, or a clip's norms would not be those of what is summed.
        with float32_products(), without_autocast(weights.device):
            return self.change.weighted_sum(_times(weights, self.factors))

    def magnitudes(self) -> Tensor:
        return _times(self.factors.abs(), self.change.magnitudes())

    def squared_norms(self) -> Tensor:
        # Not by the factor's square, which may underflow beside a huge change.
        return _times(self.factors, self.change.squared_norms().sqrt()).square()


def _times(factors: Tensor, values: Tensor) -> Tensor:
    return factors * silenced(values, factors)
