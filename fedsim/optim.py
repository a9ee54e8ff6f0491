"""Optimisers for a Learner, for clients and for the server."""

from fedsim.dpsgd.optimizer import PrivateOptimizer
from fedsim.learning.optimizers import AdamConfig, LambConfig, SGDConfig

__all__ = ["AdamConfig", "LambConfig", "PrivateOptimizer", "SGDConfig"]
