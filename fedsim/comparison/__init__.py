"""One experiment, run in several arms over several seeds: with and without privacy, or varied."""

from fedsim.comparison.api import compare
from fedsim.comparison.comparison import load_comparison

__all__ = ["compare", "load_comparison"]
