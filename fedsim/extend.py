"""What a client method or a layer rule is written against."""

from fedsim.clients.methods.method import Method, Training
from fedsim.vmap.rules import layer_rule

__all__ = ["Method", "Training", "layer_rule"]
