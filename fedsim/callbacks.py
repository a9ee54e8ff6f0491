"""Callbacks: objects with hooks, such as `on_epoch_end(context)`, that training calls."""

from fedsim.learning.callbacks.best import EarlyStopping, KeepBest
from fedsim.learning.callbacks.clipping import GradientClipping
from fedsim.learning.callbacks.context import Context
from fedsim.learning.callbacks.hooks import CallbackError
from fedsim.learning.callbacks.logs import CSVLog, StatisticsMonitor
from fedsim.learning.callbacks.scheduler import Scheduler
from fedsim.learning.callbacks.tensorboard import TensorBoard

__all__ = [
    "CSVLog",
    "CallbackError",
    "Context",
    "EarlyStopping",
    "GradientClipping",
    "KeepBest",
    "Scheduler",
    "StatisticsMonitor",
    "TensorBoard",
]
