"""One experiment, run in several arms over several seeds: with and without privacy, or varied."""

from fedsim.comparison.api import compare

__all__ = ["compare"]
