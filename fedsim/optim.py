"""Optimisers for a Learner."""

from fedsim.privacy.optimizer import PrivateOptimizer

__all__ = ["PrivateOptimizer"]
