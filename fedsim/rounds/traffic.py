"""The bytes that a round sends. Every message has a fixed size, so counting clients is enough."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from fedsim.clients.engine import Failure, Updates
from fedsim.data.federation import Indices
from fedsim.rounds.backends import Backend
from fedsim.rounds.records import Assignment, Outcome


@dataclass
class MeteredBackend:
    """Counts the clients that another backend sends the model to, and those that reply."""

    backend: Backend
    weights: Indices  # a client of weight zero is never written to
    bytes_down: int  # for each client
    bytes_up: int
    # Where cohorts are secret, their expected size stands in for every count.
    expected_cohort: int | None = None
    is_buffered: bool = False  # so an update arrives in the round that uses it
    dropped: int = 0
    _receivers: set[int] = field(default_factory=set)
    _replies: int = 0

    @property
    def ranks(self) -> int:
        return self.backend.ranks

    def present(self, round: int, clients: list[int]) -> list[int]:
        present = self.backend.present(round, clients)
        self.dropped = self.backend.dropped
        if self.dropped:  # they were lost after they had the model
            self.note_receivers(set(clients).difference(present))
        return present

    def train(self, assignments: Sequence[Assignment]) -> Iterator[Updates | Failure]:
        for assignment in assignments:
            self.note_receivers(assignment.clients)
        return map(self._counted, self.backend.train(assignments))

    def note_receivers(self, clients: Iterable[int]) -> None:
        self._receivers.update(clients)

    def _counted(self, result: Updates | Failure) -> Updates | Failure:
        self._replies += len(result.clients) if isinstance(result, Updates) else 0
        return result

    def take_columns(self, outcome: Outcome) -> dict[str, int]:
        """For the row of the round that has just ended."""
        receivers = int((self.weights[list(self._receivers)] > 0).sum())
        replies = len(outcome.clients) if self.is_buffered else self._replies
        self._receivers, self._replies = set(), 0
        return {
            "bytes_up": (self.expected_cohort or replies) * self.bytes_up,
            "bytes_down": (self.expected_cohort or receivers) * self.bytes_down,
        }
