"""Callbacks: objects with hooks, such as `on_epoch_end(context)`, that training calls."""

from fedsim.learning.callbacks.best import EarlyStopping, KeepBest
from fedsim.learning.callbacks.hooks import CallbackError, Context
from fedsim.learning.callbacks.logs import CSVLog, StatisticsMonitor, TensorBoard
from fedsim.learning.callbacks.optimization import GradientClipping, Scheduler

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


# The callbacks that an experiment file can name.
BUILT_IN: dict[str, type] = {
    "CSVLog": CSVLog,
    "EarlyStopping": EarlyStopping,
    "GradientClipping": GradientClipping,
    "KeepBest": KeepBest,
    "Scheduler": Scheduler,
    "StatisticsMonitor": StatisticsMonitor,
    "TensorBoard": TensorBoard,
}
