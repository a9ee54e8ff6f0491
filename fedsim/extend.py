"""What a client method or a layer rule is written against."""

from fedsim.clients.methods.method import ExtraLoss, Method, Training, weights_of
from fedsim.clients.methods.personalization import FedPer
from fedsim.vmap.rules import layer_rule

__all__ = ["ExtraLoss", "FedPer", "Method", "Training", "layer_rule", "weights_of"]
