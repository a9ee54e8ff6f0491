"""Reading pickled arrays of bytes, as in CIFAR's Python version, with no code run from the file.

A pickle runs code by naming something to call. Here it gets an inert record for each of the names
by which numpy stores an array, and nothing for any other, so not even numpy is called.
"""

import io
import pickle
from typing import Any

import numpy as np

from fedsim.errors import describe, quoted

_ARRAY_NAMES = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
}


class _Record:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Record]:
        if (module, name) not in _ARRAY_NAMES:
            raise pickle.UnpicklingError(f"it names {quoted(f'{module}.{name}')}, which is not run")
        return _Record


def read_pickled(content: bytes) -> dict[str, Any]:
    """A dict of plain values and arrays. Python 2's strings come as bytes, except for the keys."""
    try:
        found = _Unpickler(io.BytesIO(content), encoding="bytes").load()
        return {
            as_text(key): _array(value) if isinstance(value, _Record) else value
            for key, value in found.items()
        }
    except Exception as error:  # which one depends on where the damage is
        raise ValueError(f"is not a pickle of plain values ({describe(error)})") from error


def as_text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _array(record: _Record) -> np.ndarray:
    _, shape, dtype, is_fortran, values = record.state
    if as_text(dtype.arguments[0]) != "u1":
        raise TypeError("it holds an array that is not of bytes")
    return np.frombuffer(values, np.uint8).reshape(shape, order="F" if is_fortran else "C")
