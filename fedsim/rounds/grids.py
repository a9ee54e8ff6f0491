"""Flower Grids that need no Flower runtime."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid


class InProcessGrid(Grid):
    """Flower's mailbox methods, for a subclass that answers at once in `send_and_receive`."""

    def __init__(self) -> None:
        self._run: Any = None
        self._mailbox: dict[str, list[Message]] = {}
        self._tickets = map(str, count())

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        answers = {next(self._tickets): list(self.send_and_receive([m])) for m in messages}
        self._mailbox |= answers
        return list(answers)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [reply for ticket in message_ids for reply in self._mailbox.pop(ticket, [])]


class CohortView(InProcessGrid):
    """What a strategy is shown of the grid: the round's cohort and nobody else."""

    def __init__(self, cohort: Sequence[int]) -> None:
        super().__init__()
        self._cohort = cohort

    def get_node_ids(self) -> Iterable[int]:
        return list(self._cohort)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        raise RuntimeError("a strategy must return its messages, and not send them itself")
