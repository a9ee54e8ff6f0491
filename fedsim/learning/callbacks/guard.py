"""Keeping a user's hooks out of a private optimiser's mechanism.

No hook runs while a gradient without noise exists, and a user's hook is shown nothing that comes
from the private rows. So what it may do, which is to stop or to change the noised gradient, is
post-processing. This catches mistakes. It is no sandbox: a hook is Python, and can open the data.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fedsim.dpsgd.optimizer import PrivateOptimizer, clipped_sum_of
from fedsim.errors import InputError
from fedsim.learning.batches import map_tensors
from fedsim.learning.callbacks.best import is_from_training
from fedsim.learning.callbacks.hooks import Context, Hook, Hooks
from fedsim.learning.private import torch_optimizer
from fedsim.learning.stepper import Trainable
from fedsim.tensors import identical

BEFORE_STEP = "on_train_batch_before_step"
_INSIDE_CLIPPING = [f"on_train_batch_after_{part}" for part in ("pred", "loss", "backward")]
_HIDDEN = "Under privacy a hook sees no training batch, prediction, loss or metric."


def refuse_unreachable_hooks(hooks: Hooks, optimizer: Any) -> None:
    for hook in _INSIDE_CLIPPING:
        for name in hooks.having(hook):
            raise InputError(
                f"{name}.{hook}: under privacy no hook runs inside the clipping, where it could "
                f"change the loss or a gradient without noise. Use {BEFORE_STEP}, which has the "
                "noised gradient."
            )
    if torch_optimizer(optimizer) is optimizer:
        for name in hooks.having(BEFORE_STEP):
            raise InputError(
                f"{name}.{BEFORE_STEP}: this private optimizer does not show its noised gradient. "
                "Have it keep the torch optimizer that it steps as .optimizer."
            )


def call_guarded(learner: Trainable, hook: Hook, context: Context) -> None:
    """Call a hook without the private values, and refuse what it may not change."""
    metrics, batch, loss = context.metrics, context.batch, context.loss
    private = {key: value for key, value in metrics.items() if is_from_training(key)}
    context.metrics = {key: value for key, value in metrics.items() if key not in private}
    if context.is_training:
        context.batch = context.loss = None
    before = map_tensors(lambda tensor: tensor.detach().clone(), _mechanism(learner, context))
    try:
        hook(context)
    except Exception as error:
        error.add_note(_HIDDEN)
        raise
    for part, value in _mechanism(learner, context).items():
        if not _is_same(before[part], value):
            raise InputError(
                f"it changed {part}, so the training would not be the one that is accounted. "
                "Under privacy a hook may stop the fit, or change the noised gradient in "
                f"{BEFORE_STEP}. For the rate, use a Scheduler."
            )
    context.metrics = private | context.metrics | private
    if context.is_training:
        context.batch, context.loss = batch, loss


def _mechanism(learner: Trainable, context: Context) -> dict[str, Any]:
    model, optimizer = learner.model, learner.optimizer
    inner = torch_optimizer(optimizer)
    total = clipped_sum_of(optimizer) if isinstance(optimizer, PrivateOptimizer) else None
    parameters = list(model.parameters())
    return {
        "the batch": context.batch if context.is_training else None,
        "the prediction": context.prediction if context.is_training else None,
        "the loss": [id(learner.criterion), context.loss if context.is_training else None],
        "the parameters": [(id(p), p.requires_grad, p) for p in parameters],
        "the buffers": dict(model.named_buffers()),
        "the model": [id(context.model), *map(_identity, model.modules())],
        "the gradients without noise": [
            [len(p._backward_hooks or ()) for p in parameters],
            total and total._sums,
        ],
        "the clip": total and [vars(total.clipping), id(total.slots)],
        "the optimizer": [
            [id(optimizer), id(inner), context.is_private, *map(id, context.optimizers.values())],
            {
                key: v
                for key, v in vars(optimizer).items()
                if isinstance(v, float | int) or callable(v)
            },
            inner.state_dict() if isinstance(inner, Optimizer) else None,
            _identity(inner),
        ],
    }


def _identity(part: nn.Module | Optimizer) -> list[Any]:
    """Which object this is, and the hooks of torch's own kind that are on it."""
    hooks = [list(value) for key, value in vars(part).items() if key.endswith("_hooks")]
    return [id(part), id(vars(part).get("forward")), hooks]


def _is_same(before: Any, now: Any) -> bool:
    if isinstance(before, Tensor):
        return isinstance(now, Tensor) and identical(before.to_dense(), now.to_dense())
    if isinstance(before, dict):
        return isinstance(now, Mapping) and _is_same([*before.items()], [*now.items()])
    if isinstance(before, list | tuple):
        is_alike = isinstance(now, list | tuple) and len(before) == len(now)
        return is_alike and all(map(_is_same, before, now))
    return before is now or (type(before) is type(now) and before == now)
