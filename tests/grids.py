"""A Flower Grid with no Flower runtime behind it."""

from itertools import count

from fedsim.rounds.messages import CohortGrid


class InProcessGrid(CohortGrid):
    def __init__(self):
        super().__init__([])
        self._mailbox, self._tickets = {}, map(str, count())

    def pull_messages(self, message_ids):
        return [reply for ticket in message_ids for reply in self._mailbox.pop(ticket, [])]
