"""Optimisers for a Learner, for clients and for the server."""

from fedsim.learning.optimizers.configs import AdamConfig, LambConfig, SGDConfig
from fedsim.privacy.optimizer import PrivateOptimizer

__all__ = ["AdamConfig", "LambConfig", "PrivateOptimizer", "SGDConfig"]
