"""The loop engine: each client's Learner in turn. It takes any model, and defines what is right."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from fedsim.clients.client import Client
from fedsim.clients.engine import DenseChange, Failure, Updates
from fedsim.clients.task import Task
from fedsim.data.federation import ClientData
from fedsim.device_errors import raise_device_error
from fedsim.dpsgd.steps import Planner
from fedsim.errors import RunError
from fedsim.learning.batches import Criterion
from fedsim.learning.learner import Learner
from fedsim.tensors import identical
from fedsim.user_code import Raised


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
        client = Client(id, self._learner, self._data, self._privacy)
        try:
            update, buffers, loss = client.fit(task)
        except Exception as error:
            raise_device_error(error)
            return Failure(id, Raised.of(error))
        buffers = {name: buffer[None] for name, buffer in buffers.items()}
        metrics = {name: update.new_tensor([value]) for name, value in client.metrics.items()}
        change, losses = DenseChange(update[None]), update.new_tensor([loss])
        return Updates([id], [change], buffers, losses, metrics=metrics)


@contextmanager
def holding_frozen(key: str, *models: nn.Module) -> Iterator[None]:
    """Undo any change to them, so that no saved model holds it, and end the run."""
    places = [
        (f"{path}.{name}".lstrip("."), module, name, parameter)
        for model in models
        for path, module in model.named_modules()
        for name, parameter in module.named_parameters(recurse=False)
        if not parameter.requires_grad
    ]
    # By value, since a write through `.data` leaves a tensor's version as it was.
    before = {parameter: parameter.clone() for parameter in {place[-1] for place in places}}
    changed = []
    try:
        yield
    finally:
        for path, module, name, parameter in places:
            parameter.grad = None
            is_frozen = not parameter.requires_grad and getattr(module, name, None) is parameter
            if not (is_frozen and identical(parameter, before[parameter])):
                changed.append(path)
                parameter.requires_grad_(False).data = before[parameter]
                setattr(module, name, parameter)
    if changed:
        raise RunError(
            f"{key}: a client changed or unfroze the frozen parameter {changed[0]!r}, which the "
            "server and all clients share. The change is undone. To train it, leave it unfrozen "
            "in the model."
        )
