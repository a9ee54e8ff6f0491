"""The loop engine: each client's Learner in turn. It takes any model, and defines what is right."""

from collections.abc import Iterator, Sequence

from torch import nn

from fedsim.cohort.client import Client
from fedsim.cohort.engine import DenseChange, Failure, Updates, is_out_of_memory
from fedsim.cohort.task import Task
from fedsim.data.federation import ClientData
from fedsim.errors import describe
from fedsim.learning.batches import Criterion
from fedsim.learning.learner import Learner
from fedsim.privacy.sample_level import SampleLevel


class LoopEngine:
    name = "loop"

    def __init__(
        self,
        model: nn.Module,
        criterion: Criterion,
        data: ClientData,
        privacy: SampleLevel | None = None,
    ) -> None:
        self._learner = Learner(model, criterion, None, data.device, None)
        self._data = data
        self._privacy = privacy

    def train(self, task: Task, clients: Sequence[int]) -> Iterator[Updates | Failure]:
        for client in clients:
            try:
                update, buffers, loss = Client(
                    client, self._learner, self._data, self._privacy
                ).fit(task)
            except Exception as error:
                if is_out_of_memory(error):
                    raise MemoryError(describe(error)) from error
                yield Failure(client, describe(error))
            else:
                buffers = {name: buffer[None] for name, buffer in buffers.items()}
                losses = update.new_tensor([loss])
                yield Updates([client], [DenseChange(update[None])], buffers, losses)
