"""Client methods: what a client does with the model, beyond training it and sending it back."""

from collections.abc import Callable

from fedsim.clients.methods.fedem import FedEM
from fedsim.clients.methods.method import Method
from fedsim.clients.methods.personalization import FedBN, FedPer, FineTune
from fedsim.clients.methods.scaffold import Scaffold

BUILT_IN: dict[str, Callable[..., Method]] = {
    "FedEM": FedEM,
    "SCAFFOLD": Scaffold,
    "FedPer": FedPer,
    "FedBN": FedBN,
    "FineTune": FineTune,
}
