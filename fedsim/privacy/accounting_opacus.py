"""Opacus's numerical routines, imported on first use because that takes seconds."""

import logging
import warnings
from functools import cache
from types import ModuleType


@cache
def analysis() -> ModuleType:
    """`opacus.accountants.analysis`, with its `prv` and `rdp`."""
    # Opacus calls logging.basicConfig, which does nothing while the root logger has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        with warnings.catch_warnings(action="ignore"):
            import opacus.accountants.analysis.prv
            import opacus.accountants.analysis.rdp
    finally:
        logging.root.removeHandler(placeholder)
    return opacus.accountants.analysis
