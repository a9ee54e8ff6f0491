"""Optimisers for a Learner, for clients and for the server."""

from fedsim.learning.optimizers import AdamConfig, LambConfig, SGDConfig
from fedsim.privacy.dp_sgd import PrivateOptimizer

__all__ = ["AdamConfig", "LambConfig", "PrivateOptimizer", "SGDConfig"]
