"""From steps to epsilon, and from epsilon to noise. It imports no torch."""

from fedsim.privacy.accounting.subsampled_gaussian import calibrate, check, epsilon, joint_epsilon

__all__ = ["calibrate", "check", "epsilon", "joint_epsilon"]
