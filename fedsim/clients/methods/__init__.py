"""Client methods: what a client does with the model, beyond training it and sending it back."""

from fedsim.clients.methods.ditto import Ditto
from fedsim.clients.methods.feddyn import FedDyn
from fedsim.clients.methods.fedem import FedEM
from fedsim.clients.methods.fednova import FedNova
from fedsim.clients.methods.fedrep import FedRep
from fedsim.clients.methods.method import Method
from fedsim.clients.methods.moon import Moon
from fedsim.clients.methods.personalization import FedBN, FedPer, FineTune
from fedsim.clients.methods.pfedme import PFedMe
from fedsim.clients.methods.scaffold import Scaffold

BUILT_IN: dict[str, type[Method]] = {
    "FedEM": FedEM,
    "SCAFFOLD": Scaffold,
    "FedPer": FedPer,
    "FedBN": FedBN,
    "FineTune": FineTune,
    "FedNova": FedNova,
    "FedDyn": FedDyn,
    "MOON": Moon,
    "Ditto": Ditto,
    "pFedMe": PFedMe,
    "FedRep": FedRep,
}
