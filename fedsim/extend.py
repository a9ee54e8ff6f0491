"""What a client method or a layer rule is written against."""

from fedsim.cohort.methods.method import Method, Training
from fedsim.lanes.rules import layer_rule

__all__ = ["Method", "Training", "layer_rule"]
