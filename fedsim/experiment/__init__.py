"""The experiment file: its schema, and reading it."""

from fedsim.experiment.loader import Experiment

__all__ = ["Experiment"]
