"""Asking sites over Flower's real Grid: by their clients' numbers, and within a time limit."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from threading import Thread

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedsim.deploy import protocol
from fedsim.deploy.flower_internals import NODE_UNAVAILABLE, RunStopped
from fedsim.deploy.polling import pause
from fedsim.errors import describe

PATIENCE_SECONDS = 30  # for a site that is not connected, where it may well be away
_POLL_SECONDS = 0.25
_POLLS_PER_SECOND = 60  # over all sites
_REASON_LENGTH = 400
NOT_CONNECTED = "it is not connected"
_GONE = "it lost its connection"
_LATE = "it did not reply within"


class Declined(str):
    """Why a site will not do what it was asked. Any other text is why it could not."""


Answer = RecordDict | str


def is_absence(reason: str) -> bool:
    return reason in (NOT_CONNECTED, _GONE) or reason.startswith(_LATE)


class Messenger:
    def __init__(self, grid: Grid, names: Sequence[str], seconds: float) -> None:
        self.names = names
        self._grid = grid
        self._seconds = seconds
        self._least_pause = len(names) / _POLLS_PER_SECOND
        self._questioned: set[int] = set()
        self._claims: dict[str, int] = {}  # the latest node to say that it is each site

    def ask(
        self,
        kind: str,
        clients: Collection[int],
        write: Callable[[int], RecordDict],
        wanted: int | None,
        check: Callable[[int, RecordDict], Answer],
    ) -> dict[int, Answer]:
        """The clients' answers, as `check` leaves them.

        Sites that are not connected are waited for only while that can bring the sound answers up
        to `wanted`. With None, each is waited for to the end, whatever the others do.
        """
        deadline = time.monotonic() + self._seconds
        inbox = SimpleQueue[tuple[int, Answer]]()
        answers: dict[int, Answer] = dict.fromkeys(clients, NOT_CONNECTED)
        unsent, awaited = set(clients), set[int]()
        while (is_open := time.monotonic() < deadline) or not inbox.empty():
            nodes = self._connected(deadline) if unsent and is_open else {}
            for client in sorted(unsent & nodes.keys()):
                unsent.remove(client)
                answers[client] = f"{_LATE} {self._seconds:g} s"
                awaited.add(client)
                deliver = partial(lambda client, answer: inbox.put((client, answer)), client)
                self._post(kind, write(client), nodes[client], deadline, deliver)
            sound = sum(isinstance(answer, RecordDict) for answer in answers.values())
            is_needed = unsent if wanted is None else sound < wanted <= sound + len(unsent)
            if not (awaited or is_needed):
                break
            with suppress(Empty):
                client, answer = inbox.get(timeout=min(1, max(0, deadline - time.monotonic())))
                awaited.remove(client)
                answers[client] = _checked(check, client, answer)
                if answer is _GONE and kind not in protocol.COSTLY:
                    unsent.add(client)
        return answers

    def wait_for(self, clients: Collection[int], wanted: int, most: float = inf) -> list[int]:
        """Those that are connected, once `wanted` are or the time, of at `most` seconds, is up."""
        deadline = time.monotonic() + min(self._seconds, most)
        while True:
            found = sorted(self._connected(deadline).keys() & clients)
            if not len(found) < wanted <= len(clients) or time.monotonic() >= deadline:
                return found
            time.sleep(_POLL_SECONDS)

    def _connected(self, deadline: float) -> dict[int, int]:
        """Each client's node. A name that its key was registered under beats any node's word."""
        names = {node.node_id: node.name for node in self._grid.get_nodes()}
        for node in names.keys() - self._questioned:
            if names[node] not in self.names:
                self._questioned.add(node)
                self._post(protocol.NAME, RecordDict(), node, deadline, partial(self._note, node))
        nodes = {name: node for name, node in self._claims.copy().items() if node in names}
        nodes |= {name: node for node, name in names.items()}
        return {client: nodes[name] for client, name in enumerate(self.names) if name in nodes}

    def _note(self, node: int, answer: Answer) -> None:
        if answer is _GONE:
            self._questioned.discard(node)
        elif isinstance(answer, RecordDict):
            with suppress(ValueError):
                self._claims[str(protocol.facts(answer).get("name"))] = node

    def _post(
        self,
        kind: str,
        content: RecordDict,
        node: int,
        deadline: float,
        deliver: Callable[[Answer], None],
    ) -> None:
        # It expires with the round, so that a site which comes back does not train for nothing.
        message = Message(content, node, kind, ttl=max(deadline - time.monotonic(), 1))
        if tickets := list(filter(None, self._grid.push_messages([message]))):
            # A thread each, since pulling blocks for minutes on a reply that was cut off halfway.
            Thread(target=self._collect, args=(tickets[0], deadline, deliver), daemon=True).start()
        else:
            deliver("its message could not be sent")

    def _collect(self, ticket: str, deadline: float, deliver: Callable[[Answer], None]) -> None:
        sent = time.monotonic()
        try:
            while time.monotonic() < deadline:
                for reply in self._grid.pull_messages([ticket]):
                    # Not by its sender: the SuperLink answers in its own name for a dead node.
                    if reply.metadata.reply_to_message_id == ticket:
                        return deliver(_read(reply))
                time.sleep(max(self._least_pause, pause(sent, _POLL_SECONDS)))
        except RunStopped:
            pass  # the main thread hears of it too
        except Exception as error:
            deliver(f"its reply cannot be read: {_tidy(describe(error))}")
        return None


def _checked(check: Callable[[int, RecordDict], Answer], client: int, answer: Answer) -> Answer:
    try:
        return check(client, answer) if isinstance(answer, RecordDict) else answer
    except Exception as error:  # nothing that a site sends may end the run
        cause = str(error) if type(error) is ValueError else describe(error)
        return f"its reply is malformed: {_tidy(cause)}"


def _read(reply: Message) -> Answer:
    if not reply.has_error():
        return reply.content
    code, reason = reply.error.code, _tidy(reply.error.reason or "it gave no reason")
    if code == protocol.DECLINED:
        return Declined(f"it declines, as {reason}")
    return _GONE if code == NODE_UNAVAILABLE else reason


def _tidy(text: str) -> str:
    """One short line, whatever a site sends."""
    return " ".join(text[:_REASON_LENGTH].split()).rstrip(".")
