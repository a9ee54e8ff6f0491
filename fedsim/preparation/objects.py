"""What a Python caller passes in place of names in the experiment."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.serverapp.strategy import Strategy
from torch import nn
from torch.utils.data import Dataset

from fedsim.clients.methods import Method
from fedsim.data.cache import DataCache
from fedsim.data.rules import DataRules
from fedsim.learning.batches import Criterion, Metric


@dataclass(frozen=True)
class Objects:
    model: Callable[..., nn.Module] | None = None
    clients: Sequence[Dataset] | None = None
    test: Dataset | None = None
    strategy: Callable[..., Strategy] | None = None
    loss: Criterion | None = None
    metric: Metric | None = None
    method: Method | None = None
    callbacks: Sequence[object] = ()
    client_callbacks: Sequence[object] = ()
    sample_weights: Sequence[Any] | None = None
    optimizer: Callable[..., Any] | None = None
    server_optimizer: Callable[..., Any] | None = None
    # The rest are no caller's.
    data_rules: DataRules | None = None  # a resumed run's, or a comparison's
    stored_task: str | None = None  # a resumed run's `data.task`, which is not guessed again
    stored_scales: dict[str, Any] | None = None  # a resumed run's, which are not released again
    data_cache: DataCache | None = None  # a comparison's, for these `clients` and `test` only
    hides_test: bool = False  # from a trial of tuning
