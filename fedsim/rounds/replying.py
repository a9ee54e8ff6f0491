"""An engine's outcomes as replies. Nothing here makes the host wait between chunks."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from fedsim.clients.engine import Failure, Updates
from fedsim.data.federation import Indices
from fedsim.learning.state import Buffers, ModelState, all_finite, newly_non_finite
from fedsim.rounds.averaging import StateMean
from fedsim.rounds.records import NOT_FINITE, Reply
from fedsim.tensors import fetched, sent

Outcomes = Iterable[Updates | Failure]


def one_each(outcomes: Outcomes, start: ModelState, sizes: Indices) -> Iterator[Reply | Failure]:
    for end in fetched(_ends(outcomes, start), start.parameters):
        if isinstance(end, Failure):
            yield end
        else:
            client, parameters, buffers, loss = end
            yield Reply([client], ModelState(parameters, buffers), int(sizes[client]), float(loss))


def _ends(
    outcomes: Outcomes, start: ModelState
) -> Iterator[tuple[int, Tensor, Buffers, Tensor] | Failure]:
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            yield outcome
        else:
            for index, client in enumerate(outcome.clients):
                parameters = start.parameters + outcome.of(index)
                yield client, parameters, outcome.buffers_of(index), outcome.losses[index]
        del outcome  # frees this chunk before the next is trained


def merged(outcomes: Outcomes, start: ModelState, sizes: Indices) -> Iterator[Reply | Failure]:
    """One reply with the mean of those whose results are finite. The others fail."""
    mean, clients, losses = StateMean(start), [], []
    for outcome in outcomes:
        if isinstance(outcome, Failure):
            yield outcome
        else:
            is_sound = _add_sound(mean, outcome, sizes[outcome.clients], start)
            clients += outcome.clients
            losses.append(outcome.losses.where(is_sound, math.nan))
        del outcome

    found = zip(clients, torch.cat(losses).tolist() if losses else [], strict=True)
    sound = {client: loss for client, loss in found if math.isfinite(loss)}
    yield from (Failure(client, NOT_FINITE) for client in clients if client not in sound)
    if examples := int(sizes[list(sound)].sum()):
        loss = sum(int(sizes[client]) * loss for client, loss in sound.items()) / examples
        yield Reply(sorted(sound), mean.result(), examples, loss)


def _add_sound(mean: StateMean, updates: Updates, sizes: Indices, start: ModelState) -> Tensor:
    """Returns whether each client was added."""
    like, is_sound = start.parameters, updates.losses.isfinite()
    for name, stack in updates.buffers.items():
        is_sound &= ~newly_non_finite(stack, start.buffers[name]).reshape(len(stack), -1).any(dim=1)
    counts = sent(sizes, like.device, like.dtype)

    def mean_update(counts: Tensor) -> Tensor:
        return updates.weighted_sum(counts / counts.sum().clamp(min=1))

    # A CPU can look at the sum for free, and a finite one spares it a pass over every update.
    update = mean_update(counts * is_sound) if like.is_cpu else None
    if update is None or not all_finite(update):
        is_sound &= updates.magnitudes().isfinite()
        update = mean_update(counts * is_sound)
    mean.add(update, updates.buffers, counts * is_sound)
    return is_sound
