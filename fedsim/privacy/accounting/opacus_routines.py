"""Opacus's numerical routines, imported on first use because that takes seconds."""

import logging
import warnings
from functools import cache
from types import ModuleType


@cache
def prv_routines() -> ModuleType:
    # Opacus calls logging.basicConfig, which does nothing while the root logger has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        with warnings.catch_warnings(action="ignore"):
            from opacus.accountants.analysis import prv
    finally:
        logging.root.removeHandler(placeholder)
    return prv
