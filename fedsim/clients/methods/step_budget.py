"""A client method under sample-level privacy. It may see nothing but the results of noised steps,
and take no more of those than the round has been charged for.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NoReturn

from fedsim.clients.methods.method import Training
from fedsim.clients.task import Recipe
from fedsim.dpsgd.steps import Planner
from fedsim.errors import RunError


class NotCovered(RunError):
    """It ends the run, and not just the client's turn."""


def refuse(what: str, *_: object, **__: object) -> NoReturn:
    raise NotCovered(
        f"client.method: {what}, which sample-level privacy does not cover. "
        'Leave that out, or use level = "client".'
    )


class StepBudget:
    """Of some clients, for one call of the method."""

    def __init__(self, planner: Planner, is_charged: bool) -> None:
        self._planner, self._is_charged = planner, is_charged
        self._taken: Counter[int] = Counter()

    def spend(self, clients: Sequence[int], asked: Training, recipe: Recipe) -> None:
        if not self._is_charged:
            refuse("it trains in personalize, outside any round")
        if asked.sample_weights is not None or asked.extra_loss:
            refuse("it gives a Training sample_weights or an extra_loss")
        if asked.same_batch or asked.same_shuffle:
            refuse("it takes several steps on one batch")
        for client in clients:
            self._taken[client] += self._planner.steps(client, recipe)
            if self._taken[client] > (paid := self._planner.paid_steps(client)):
                raise NotCovered(
                    f"client.method: it asks for {self._taken[client]:,} steps in a round, and "
                    f"sample-level privacy has charged {paid:,}. Count them all in total_steps."
                )
