"""Client methods: what a client does with the model, beyond training it and sending it back."""

from collections.abc import Callable

from fedsim.cohort.methods.fedem import FedEM
from fedsim.cohort.methods.fine_tuning import FineTune
from fedsim.cohort.methods.local_layers import FedBN, FedPer
from fedsim.cohort.methods.method import Method
from fedsim.cohort.methods.scaffold import Scaffold

BUILT_IN: dict[str, Callable[..., Method]] = {
    "FedEM": FedEM,
    "SCAFFOLD": Scaffold,
    "FedPer": FedPer,
    "FedBN": FedBN,
    "FineTune": FineTune,
}
