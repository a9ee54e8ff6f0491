"""How far one row may bear on how the others are read and held out. A run keeps its rules."""

from enum import StrEnum


class DataRules(StrEnum):
    # A row is held out by its own inputs. With a schema, each cell is read on its own.
    PRIVATE = "private"
    # The same rows are held out, unless they are on demand or mostly repeats, or a client would
    # keep none: then they go by position. A column's cells show how its numbers and dates are read.
    PLAIN = "plain"
    # For runs whose folders name no rules. All rows are held out by position, and read as in PLAIN.
    POSITIONAL = "positional"
