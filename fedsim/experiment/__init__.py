"""The experiment file: its schema, and reading it."""

from fedsim.experiment.schema import Experiment

__all__ = ["Experiment"]
