"""NumPy's files: an NPZ archive, or a folder of NPY files. A pickle is never opened."""

import logging
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from fedsim import limits
from fedsim.data.files import parts
from fedsim.data.files.parts import Part
from fedsim.data.paths import SPLIT_NAMES
from fedsim.errors import InputError, describe, listed

logger = logging.getLogger(__name__)

MAX_UNPACKED_BYTES = 2**33  # of a compressed array, which must be held in memory
INPUT_NAMES = ("x", "images", "inputs", "features")
LABEL_NAMES = ("y", "labels", "targets")
_ROLES = {
    **dict.fromkeys(INPUT_NAMES, "x"),
    **dict.fromkeys(LABEL_NAMES, "y"),
    **dict.fromkeys(("clients", "client"), "clients"),
    **dict.fromkeys(("weights", "weight"), "weights"),
}
_MAP_IT = "Saved by np.savez, it would be memory-mapped."
_PICKLE_MAGIC = b"\x80"
_ZIP_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and extra field

Load = Callable[[], np.ndarray]


def read_npz(path: Path) -> list[Part]:
    with _naming(str(path)):
        with path.open("rb") as file:
            _refuse_pickle(file.read(1) == _PICKLE_MAGIC)
        with zipfile.ZipFile(path) as archive:
            loads = {}
            for member in archive.infolist():
                name = member.filename.removesuffix(".npy")
                with _naming(f"{path}, {name}"), archive.open(member) as stream:
                    loads[name] = _member(path, archive, member, stream)
            return _parts(path, loads)


def check_npz_sizes(paths: Sequence[Path]) -> None:
    """From their headers: whether the arrays that will be held in memory fit there together."""
    held = 0
    for path in filter(zipfile.is_zipfile, paths):  # reading any other will say what is wrong
        with _naming(str(path)), zipfile.ZipFile(path) as archive:
            for member in (members := archive.infolist()):
                name = member.filename.removesuffix(".npy")
                # A lone array, whatever its name, is the inputs of `fedsim predict`.
                if role := _split_and_role(name)[1] or (len(members) == 1 and "x"):
                    with _naming(f"{path}, {name}"), archive.open(member) as stream:
                        held += _held_bytes(member, _header(stream, member.file_size), role)
        limits.check_memory(path, held, "with this file, the arrays", _MAP_IT)


def _held_bytes(member: zipfile.ZipInfo, layout: dict[str, Any], role: str) -> int:
    is_packed, size = member.compress_type != zipfile.ZIP_STORED, member.file_size
    if is_packed and size > MAX_UNPACKED_BYTES:
        limit = f"{MAX_UNPACKED_BYTES / 2**30:g} GiB"
        raise _Unusable(f"it is compressed, and unpacks to more than {limit}. {_MAP_IT}")
    if role == "x" and not is_packed and size > parts.LARGE_BYTES:
        return 0
    shape, dtype = layout["shape"], layout["dtype"]
    used = parts.input_type(dtype, len(shape))
    return size + prod(shape) * used.itemsize * (used != dtype)


def read_npy_files(folder: Path, paths: Sequence[Path]) -> list[Part]:
    loads: dict[str, Load] = {}
    for path in paths:
        with _naming(str(path)), path.open("rb") as file:
            layout = _header(file, path.stat().st_size)
            loads[path.stem] = partial(np.memmap, path, mode="r", offset=file.tell(), **layout)
    return _parts(folder, loads)


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _Unusable as error:
        raise InputError(f"{place}: {error}") from error
    except (
        *(OSError, EOFError, ValueError, RuntimeError, MemoryError),
        *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
    ) as error:
        raise InputError(
            f"{place} cannot be read ({describe(error)}). Save it again with numpy."
        ) from error


class _Unusable(Exception):
    pass


def _refuse_pickle(is_pickle: bool) -> None:
    if is_pickle:
        raise _Unusable(
            "it holds a pickle, which could run code and is never opened. Save arrays of numbers "
            "or strings, not of objects."
        )


def _header(file: IO[bytes], size: int) -> dict[str, Any]:
    """How the array lies in the file, which is left at its first value."""
    _refuse_pickle(file.read(1) == _PICKLE_MAGIC)
    file.seek(0)
    read = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(file)
    _refuse_pickle(dtype.hasobject)
    if file.tell() + prod(shape) * dtype.itemsize > size:
        raise _Unusable(f"it is truncated, too short for an array of {shape}. Save it again.")
    return {"shape": shape, "dtype": dtype, "order": "F" if is_fortran else "C"}


def _member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, file: IO[bytes]) -> Load:
    layout, start = _header(file, member.file_size), file.tell()

    def load() -> np.ndarray:
        if member.file_size > parts.LARGE_BYTES:
            if member.compress_type == zipfile.ZIP_STORED:
                with path.open("rb") as raw:
                    raw.seek(member.header_offset)
                    skipped = sum(_ZIP_HEADER.unpack(raw.read(_ZIP_HEADER.size)))
                    offset = raw.tell() + skipped + start
                return np.memmap(path, mode="r", offset=offset, **layout)
            logger.info("%s is compressed, so it is read whole. %s", member.filename, _MAP_IT)
        with archive.open(member) as stream:
            return npy.read_array(stream, allow_pickle=False)

    return load


def _split_and_role(name: str) -> tuple[str, str | None]:
    words = name.lower().split("_")
    split = next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), "train")
    return split, _ROLES.get("_".join(word for word in words if word not in SPLIT_NAMES))


def _parts(path: Path, loads: Mapping[str, Load]) -> list[Part]:
    named: dict[str, dict[str, str]] = {"train": {}}
    unused = []
    for name in loads:
        split, role = _split_and_role(name)
        if role is None or (role == "weights" and split != "train"):
            unused.append(name)
        elif (other := named.setdefault(split, {}).setdefault(role, name)) != name:
            raise InputError(f"{path} has both {other} and {name}, for one purpose. Remove one.")
    if len(named) > 1 and not named["train"]:
        del named["train"]  # a file for data.test
    for split, names in named.items():
        for role in sorted({"x", "y"} - names.keys()):
            raise InputError(
                f"{path} has no array named {role}{f'_{split}' * (split != 'train')}, only "
                f"{listed(loads) or 'nothing'}. Save the inputs as x and the labels as y."
            )
    if unused:
        logger.warning("Left out of %s, for their unknown names: %s.", path, listed(unused))
    return [_part(path, split, names, loads) for split, names in named.items()]


def _part(path: Path, split: str, names: dict[str, str], loads: Mapping[str, Load]) -> Part:
    arrays = {}
    for role in sorted(names, key=lambda role: role != "x"):
        with _naming(f"{path}, {names[role]}"):
            array = arrays[role] = _checked(loads[names[role]](), role)
            if len(array) != len(arrays["x"]):
                raise _Unusable(
                    f"it has {len(array):,} rows, but {names['x']} has {len(arrays['x']):,}. "
                    "Give each input one."
                )
    clients = owners = None
    if "clients" in arrays:
        found, owners = np.unique(arrays["clients"], return_inverse=True)
        clients = list(map(str, found.tolist()))
    name = str(path) if split == "train" else f"{path}, {split} set"
    return Part(
        *(split, name, arrays["x"], arrays["y"], lambda row: f"{name}, row {row}"),
        *(clients, owners, arrays.get("weights")),
    )


def _checked(array: np.ndarray, role: str) -> np.ndarray:
    if not array.ndim or not array.size:
        raise _Unusable(f"its shape is {array.shape}, so it has no rows.")
    if array.dtype.kind not in ("biuf" if role in ("x", "weights") else "biufUS"):
        raise _Unusable(f"it holds {array.dtype}. Store numbers.")
    if role == "x":
        return array if array.ndim > 1 else array[:, None]
    array = np.char.decode(array, "utf-8") if array.dtype.kind == "S" else np.array(array)
    if role == "y":
        return array
    if array.size != len(array):
        raise _Unusable(f"its shape is {array.shape}. Give one value for each row.")
    if role == "clients" and array.dtype.kind == "f":
        if not (np.isfinite(array) & (array == array.round())).all():
            raise _Unusable("it holds fractions or NaN. Name clients by integers or strings.")
        array = array.astype(np.int64)
    return array.ravel()
