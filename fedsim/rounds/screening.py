"""Sorting a round's replies into those that may be used and those that are set aside."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from flwr.app import Message

from fedsim.learning.state import ModelState
from fedsim.rounds import records
from fedsim.rounds.averaging import RunningMean

_NAMES_SHOWN = 10


@dataclass(frozen=True)
class Screened:
    usable: list[Message]  # in the order of their senders, and without buffers
    mean: records.Reply | None
    failures: dict[int, str]  # the reason for each client


def describe_failures(failures: dict[int, str], names: Sequence[str] | None = None) -> str:
    clients = defaultdict(list)
    for client, reason in sorted(failures.items()):
        clients[reason].append(names[client] if names else str(client))
    return "; ".join(f"{_names(group)}: {reason}" for reason, group in clients.items())


def screen(replies: Iterable[Message], asked: Iterable[int], start: ModelState) -> Screened:
    usable, mean = [], RunningMean(start)
    failures = dict.fromkeys(asked, "it did not reply")
    # Sorted, because a sum in another order rounds differently.
    for message in sorted(replies, key=lambda message: message.metadata.src_node_id):
        sender = message.metadata.src_node_id
        if message.has_error():
            failures[sender] = message.error.reason or "it gave no reason"
        elif not message.content:
            failures.pop(sender, None)
        else:
            try:
                reply = records.unpack_reply(message.content, sender, start)
            except ValueError as error:
                failures[sender] = f"its reply is malformed: {error}"
                continue
            if not reply.is_finite(start):
                failures |= dict.fromkeys(reply.clients, records.NOT_FINITE)
                continue
            for client in reply.clients:
                failures.pop(client, None)
            mean.add(reply)
            message.content.pop(records.BUFFERS, None)
            usable.append(message)
    return Screened(usable, mean.result(), failures)


def _names(clients: list[str]) -> str:
    shown = ", ".join(clients[:_NAMES_SHOWN])
    more = f" and {len(clients) - _NAMES_SHOWN} more" if len(clients) > _NAMES_SHOWN else ""
    return f"client{'s' * (len(clients) > 1)} {shown}{more}"
