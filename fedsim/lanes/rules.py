"""The rules that every program over lanes starts from. A new family of layers is added here."""

from fedsim.lanes import images, sequences
from fedsim.lanes.program import Rules

RULES: Rules = {**images.RULES, **sequences.RULES}
