"""The transform that compresses updates, with error feedback: what was left out goes next time."""

import math
import secrets
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from fedsim.clients.engine import DenseChange, Failure, Updates, batch_length
from fedsim.clients.states import ClientStates
from fedsim.device_errors import raise_device_error
from fedsim.learning.state import Weights
from fedsim.randomness import stream, torch_streams
from fedsim.rounds.compressors import Compressor, Message, OwnCompressor
from fedsim.rounds.records import Assignment
from fedsim.rounds.transforms import Results
from fedsim.tensors import Downloads, sent, silenced
from fedsim.user_code import Raised

_OWNER = "compression"


class Compression:
    def __init__(
        self, compressor: Compressor, like: Tensor, states: ClientStates, seed: int | None
    ) -> None:
        """`like` is the flat parameters. Without a `seed`, the random draws are secret."""
        self.compressor, self._like, self._states, self._seed = compressor, like, states, seed
        self.outbox: list[Message] | None = None  # a site's, for each message as bytes
        (generator,) = torch_streams([stream(0, "trial")], like.device)
        made_up = torch.empty_like(like[None]).normal_(generator=generator)
        trial = compressor.encode(made_up, [generator])
        compressor.decode(trial, len(like))
        self._form = {name: tensor.to("meta") for name, tensor in trial.items()}
        self.message_bytes = sum(tensor.nbytes for tensor in trial.values())

    def __call__(self, assignment: Assignment, results: Results) -> Results:
        residuals = Downloads[tuple[list[int], Tensor, Tensor]](self._like)
        size = 1 if isinstance(self.compressor, OwnCompressor) else batch_length(self._like)
        for result in results:
            if isinstance(result, Failure):
                yield result
                continue
            for first in range(0, len(result.clients), size):
                part = _part_of(result, slice(first, first + size))
                yield self._compressed(assignment.round, part, residuals)
            del result
        self._keep(residuals.rest())

    def _compressed(self, round: int, updates: Updates, residuals: Downloads) -> Updates | Failure:
        clients, rows = updates.clients, updates.changes[0].rows(slice(None))
        if self.compressor.error_feedback:
            rows += self._residuals(clients)
        # The server sets aside an update that is not finite, so compressing must not hide one.
        is_finite = rows.amax(dim=1).isfinite() & rows.amin(dim=1).isfinite()
        rows = silenced(rows, is_finite)
        try:
            received = self._received(round, clients, rows).to(rows)
        except Exception as error:
            raise_device_error(error)
            if not isinstance(self.compressor, OwnCompressor):
                raise
            return Failure(clients[0], Raised.of(error))
        received = received + torch.where(is_finite, 0, math.nan).to(rows)[:, None]
        if self.compressor.error_feedback:
            left = rows.sub_(received)
            is_sound = left.sum(dim=1).isfinite() & updates.losses.isfinite()
            self._keep(residuals.add((clients, left, is_sound)))
        return replace(updates, changes=[DenseChange(received)])

    def _received(self, round: int, clients: list[int], rows: Tensor) -> Tensor:
        seed = secrets.randbits(256) if self._seed is None else self._seed
        sources = (stream(seed, "compression", round, client) for client in clients)
        generators = torch_streams(sources, rows.device)
        if self.outbox is None:
            return self.compressor.approximate(rows, generators)
        message = self.compressor.encode(rows, generators)
        self.outbox.append(
            {n: t.cpu().contiguous().ravel().view(torch.uint8) for n, t in message.items()}
        )
        return self.compressor.decode(message, rows.shape[1])

    def _residuals(self, clients: list[int]) -> Tensor:
        none = torch.zeros((), dtype=self._like.dtype).expand(len(self._like))
        kept = [self._states.get(client, _OWNER).get("residual", none) for client in clients]
        return sent(torch.stack(kept), self._like.device)

    def _keep(self, batches: Iterable[tuple[list[int], Tensor, Tensor]]) -> None:
        for clients, rows, is_sound in batches:
            for client, row, is_kept in zip(clients, rows, is_sound.tolist(), strict=True):
                if is_kept:
                    self._states.put(client, _OWNER, {"residual": row})

    def decode(self, raw: Message) -> Tensor:
        """The update in a site's bytes. On the host, where a bad index harms no device."""
        found = {name: (tensor.dtype, *tensor.shape) for name, tensor in raw.items()}
        if found != {name: (torch.uint8, like.nbytes) for name, like in self._form.items()}:
            raise ValueError("its update is not compressed as client.compression says")
        message = {n: raw[n].view(like.dtype).view(like.shape) for n, like in self._form.items()}
        return self.compressor.decode(message, len(self._like))[0].to(self._like.dtype)


def _part_of(updates: Updates, part: slice) -> Updates:
    """Some of the clients, with their changes written out."""

    def cut(stacks: Weights) -> Weights:
        return {name: stack[part] if len(stack) > 1 else stack for name, stack in stacks.items()}

    return Updates(
        updates.clients[part],
        [DenseChange(updates.rows(part))],
        cut(updates.buffers),
        updates.losses[part],
        cut(updates.reports),
        cut(updates.metrics),
    )
