"""From an experiment to a finished run folder, on one device."""

from fedsim.simulation.api import simulate

__all__ = ["simulate"]
