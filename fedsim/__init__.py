"""Federated learning with differential privacy, on torch, Flower and Opacus.

The names in `__all__` are the public API. Everything else may change.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsim import callbacks, extend, models, monitor, optim
    from fedsim.comparison import compare, load_comparison
    from fedsim.experiment import Experiment
    from fedsim.learning.learner import Learner
    from fedsim.results.run import load_run
    from fedsim.simulation import simulate
    from fedsim.simulation.datasets import load_data

__version__ = "0.1.0"
__all__ = [
    "Experiment",
    "Learner",
    "callbacks",
    "compare",
    "extend",
    "load_comparison",
    "load_data",
    "load_run",
    "models",
    "monitor",
    "optim",
    "simulate",
]

# Flower reads these as it is imported, and would otherwise call home.
os.environ.setdefault("FLWR_TELEMETRY_ENABLED", "0")
os.environ.setdefault("FLWR_DISABLE_UPDATE_CHECK", "1")

# Imported on first use, so `fedsim --help` is instant and the Learner needs torch alone.
_HOMES = {
    "Experiment": "fedsim.experiment",
    "Learner": "fedsim.learning.learner",
    "compare": "fedsim.comparison",
    "load_comparison": "fedsim.comparison",
    "load_data": "fedsim.simulation.datasets",
    "load_run": "fedsim.results.run",
    "simulate": "fedsim.simulation",
}


def _load(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"fedsim.{name}")
    raise AttributeError(f"module 'fedsim' has no attribute {name!r}")


if not TYPE_CHECKING:  # or a misspelt name would pass as Any
    __getattr__ = _load


def __dir__() -> list[str]:
    return __all__
