"""A client: a Learner, and the rows that it may train on."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsim.cohort.schedule import draw_schedule, needs_two_rows
from fedsim.cohort.task import Task
from fedsim.data.federation import ClientData
from fedsim.learning.flat import unflatten
from fedsim.learning.learner import Learner
from fedsim.learning.state import ModelState, trainable
from fedsim.randomness import seeded_torch, stream


@dataclass(frozen=True)
class Client:
    """Clients in one process may share a Learner, since `fit` resets all of it."""

    id: int
    learner: Learner
    data: ClientData

    def fit(self, task: Task) -> tuple[ModelState, float]:
        """Train from the task's start. Returns the new state and the mean loss on the way."""
        learner, data, recipe = self.learner, self.data, task.recipe
        task.start.load_into(learner.model)
        parameters = list(trainable(learner.model).values())
        learner.optimizer = recipe.optimizer.build(parameters)
        if recipe.proximal_mu:
            anchors = unflatten(task.start.parameters, parameters)
            learner.optimizer.register_step_pre_hook(
                lambda *_: _add_proximal_gradient(parameters, anchors, recipe.proximal_mu)
            )

        plan = draw_schedule(task, self.id, data.rows_of(self.id), needs_two_rows(learner.model))
        batches = torch.from_numpy(plan.rows).to(learner.device).split(list(plan.batch_sizes))
        loader = ((data.x[rows], data.y[rows], rows) for rows in batches)
        with seeded_torch(stream(task.seed, "model", task.round, self.id), learner.device):
            loss, _ = learner.fit_epoch(loader, data.weights)
        return ModelState.of(learner.model), loss


@torch.no_grad()
def _add_proximal_gradient(
    parameters: Sequence[Tensor], anchors: Sequence[Tensor], mu: float
) -> None:
    for parameter, anchor in zip(parameters, anchors, strict=True):
        if parameter.grad is not None:
            parameter.grad = torch.add(parameter.grad.to_dense(), parameter - anchor, alpha=mu)
