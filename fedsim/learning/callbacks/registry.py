"""The callbacks that an experiment file can name."""

from fedsim.learning.callbacks.best import EarlyStopping, KeepBest
from fedsim.learning.callbacks.clipping import GradientClipping
from fedsim.learning.callbacks.logs import CSVLog, StatisticsMonitor
from fedsim.learning.callbacks.scheduler import Scheduler
from fedsim.learning.callbacks.tensorboard import TensorBoard

BUILT_IN: dict[str, type] = {
    "CSVLog": CSVLog,
    "EarlyStopping": EarlyStopping,
    "GradientClipping": GradientClipping,
    "KeepBest": KeepBest,
    "Scheduler": Scheduler,
    "StatisticsMonitor": StatisticsMonitor,
    "TensorBoard": TensorBoard,
}
