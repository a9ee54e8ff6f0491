"""The parts of the manual that are made from the code."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
