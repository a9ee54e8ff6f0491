"""What happens to updates before they leave their clients. Those of privacy are in its plans.

A transform turns one stream of chunks into another. It must let go of each chunk before it asks
for the next, or two are in memory at once. `each_chunk` sees to that.
"""

from collections.abc import Callable, Iterator

import numpy as np

from fedsim.clients.engine import Failure, Updates, scaled
from fedsim.rounds.records import Assignment
from fedsim.tensors import sent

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
