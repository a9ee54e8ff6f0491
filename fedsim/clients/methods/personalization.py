"""Methods that give each client a model of its own: local layers, and fine-tuning.

The server never learns a local layer, and sees an update of zero for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from fedsim.clients.methods.method import (
    ClientView,
    CohortView,
    Method,
    Steps,
    Training,
    layer_of,
    weights_of,
)
from fedsim.clients.methods.options import Count, Positive, check_options
from fedsim.errors import InputError
from fedsim.learning.state import Weights, trainable

_NORMALISATIONS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class LocalLayers(Method):
    """All layers stay at the client, so that each trains alone. A subclass picks fewer."""

    def layers(self, model: nn.Module) -> list[nn.Module]:
        return [model]

    def server_model(self, make_model: Callable[[], nn.Module]) -> nn.Module:
        model = make_model()
        local = {id(t) for m in self.layers(model) for t in (*m.parameters(), *m.buffers())}
        named = (*trainable(model).items(), *model.named_buffers())
        self.local_names = [name for name, tensor in named if id(tensor) in local]
        if not self.local_names:
            raise InputError("this model has no such layer with anything to keep")
        return model

    def client_state(self, model: nn.Module) -> Weights:
        return self._local(weights_of(model))

    def fit_cohort(self, cohort: CohortView) -> Steps | Training:
        trained = yield Training(cohort.received | cohort.state)
        cohort.state = self._local(trained)
        return trained | self._local(cohort.received)

    def personalize(self, client: ClientView) -> Weights:
        return client.received | client.state

    def _local(self, weights: Weights) -> Weights:
        return {name: weights[name] for name in self.local_names}


class FedPer(LocalLayers):
    """Arivazhagan et al., arXiv 1912.00818: the named layers, by default the last that trains."""

    def __init__(self, local: Sequence[str] = ()) -> None:
        if not isinstance(local, list | tuple) or not all(type(name) is str for name in local):
            raise InputError(f'local should be a list of layers, such as ["fc3"], not {local!r}')
        self.local = local

    def layers(self, model: nn.Module) -> list[nn.Module]:
        return [model.get_submodule(layer_of(model, name)) for name in self.local or (None,)]


class FedBN(LocalLayers):
    """Li et al., arXiv 2102.07623: the normalisation layers, with their running statistics."""

    def layers(self, model: nn.Module) -> list[nn.Module]:
        return [module for module in model.modules() if isinstance(module, _NORMALISATIONS)]


@dataclass(frozen=True)
class FineTune(Method):
    """The tuned model is never sent, so the federation trains as it would without this."""

    epochs: Count = 1
    lr: Positive | None = None  # by default, the round's

    def __post_init__(self) -> None:
        check_options(self)

    def personalize(self, client: ClientView) -> Steps:
        return (yield Training(client.received, epochs=self.epochs, lr=self.lr))
