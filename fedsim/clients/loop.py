"""The loop engine: each client's Learner in turn. It takes any model, and defines what is right."""

from collections.abc import Iterator, Sequence

from torch import nn

from fedsim.clients.client import Client
from fedsim.clients.engine import DenseChange, Failure, Updates
from fedsim.clients.frozen import holding_frozen
from fedsim.clients.task import Task
from fedsim.data.federation import ClientData
from fedsim.device_errors import raise_device_error
from fedsim.errors import describe
from fedsim.learning.batches import Criterion
from fedsim.learning.learner import Learner
from fedsim.privacy.sample_level import Planner


class LoopEngine:
    name = "loop"

    def __init__(
        self,
        model: nn.Module,
        criterion: Criterion,
        data: ClientData,
        privacy: Planner | None = None,
    ) -> None:
        self._learner = Learner(model, criterion, None, data.device, None)
        self._data = data
        self._privacy = privacy

    def train(self, task: Task, clients: Sequence[int]) -> Iterator[Updates | Failure]:
        models = [self._learner.model] if task.recipe.callbacks else []
        for client in clients:
            with holding_frozen("client.callbacks", *models):
                outcome = self._fit(task, client)
            yield outcome

    def _fit(self, task: Task, id: int) -> Updates | Failure:
        try:
            update, buffers, loss = Client(id, self._learner, self._data, self._privacy).fit(task)
        except Exception as error:
            raise_device_error(error)
            return Failure(id, describe(error))
        buffers = {name: buffer[None] for name, buffer in buffers.items()}
        return Updates([id], [DenseChange(update[None])], buffers, update.new_tensor([loss]))
