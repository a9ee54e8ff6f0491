"""From `client.optimizer` or `server.optimizer`, or a caller's factory, to a configuration."""

import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from fedsim.errors import InputError
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.experiment.settings import OptimizerSettings
from fedsim.learning.optimizers import CONFIGS, OptimizerConfig, by_parameter
from fedsim.learning.state import copy_trainable
from fedsim.learning.torch_optimizers import BY_NAME, TorchConfig
from fedsim.preparation.naming import factory
from fedsim.randomness import seeded_globals, stream

logger = logging.getLogger(__name__)

_CLIPS = (
    "%s: %s clips the gradient to a norm of 1. Set max_norm_clip, which may be inf, or use "
    "torch.optim.Adam."
)
_SGD_RATES = {"client": 0.05, "server": 1.0}


def optimizer_config(
    side: str, settings: OptimizerSettings, given: Callable[..., Any] | None
) -> OptimizerConfig:
    key = f"{side}.optimizer"
    if given is None and settings.name in CONFIGS:
        if settings.name != "sgd" and "max_norm_clip" not in settings.options:
            logger.info(_CLIPS, key, settings.name)
        return settings.config(_SGD_RATES[side])
    make = factory(given, settings.name, key, CONFIGS | BY_NAME)
    lr = settings.lr or (_SGD_RATES[side] if make is BY_NAME["torch.optim.SGD"] else None)
    return TorchConfig.of(key, FROM_PYTHON if given else settings.name, make, lr, settings.options)


def check_optimizer(side: str, config: OptimizerConfig, model: nn.Module) -> None:
    try:
        by_parameter(config, model)
    except InputError as error:
        raise InputError(f"{side}.optimizer.params: {error}") from None
    if isinstance(config, TorchConfig):
        with seeded_globals(stream(0, "trial"), next(model.parameters()).device):
            config.try_on(f"{side}.optimizer", copy_trainable(model))
