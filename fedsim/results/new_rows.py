"""Rows that a run has not seen, read as it read the ones that it trained on."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.data import checks
from fedsim.data.files import images, masks
from fedsim.data.files.arrays import INPUT_NAMES, LABEL_NAMES, check_npz_sizes
from fedsim.data.files.leaf import read_leaf
from fedsim.data.files.parts import as_inputs
from fedsim.data.tables.files import is_table
from fedsim.data.tables.settings import TableSettings
from fedsim.errors import InputError, describe
from fedsim.inputs import Inputs, first_input, floats_as, pick
from fedsim.results.inference import input_shape, refuse_normalized
from fedsim.results.run import Run

Columns = dict[str, Sequence[Any]]
Block = tuple[Columns, Inputs]  # the columns that say which row each is, and the inputs

_TABLE_ROWS, _ARRAY_ROWS, _TEXT_ROWS = 4096, 128, 8


def read_inputs(run: Run, data: Path, ids: Sequence[str] = ()) -> Iterator[Block]:
    """`ids` name columns of a table, or arrays of an NPZ file, that come along as text."""
    refuse_normalized(run)
    settings = run.settings["data"]
    if (run.path / "schema.json").exists():
        return _of_tables(run.path / "schema.json", data, settings, ids)
    if not data.exists():
        raise InputError(f"There is no file or folder {data}.")
    if ids and data.suffix.lower() != ".npz":
        raise InputError(f"--id: it names a table's column or an NPZ file's array, not {data}'s.")
    if not isinstance(shape := input_shape(run), list):
        return _of_named_arrays(data, list(shape), ids)
    if data.suffix.lower() in (".npz", ".npy", ".json"):
        return _of_array(data, tuple(shape), ids)
    files = sorted(filter(images.is_image, data.rglob("*") if data.is_dir() else [data]))
    files = masks.without_labels(data, files) if data.is_dir() else files
    if files and len(shape) == 3 and shape[0] in (1, 3):
        return _of_images(files, tuple(shape), is_resized=bool(settings.get("image_size")))
    cause = "did not train on a table" if is_table(str(data)) else f"cannot score {data}"
    raise InputError(
        f"{run.path} {cause}. Give it an NPZ file whose x has rows of shape {tuple(shape)}"
        f"{', or images' * (len(shape) == 3)}."
    )


def labelled_arrays(file: Path, keys: list[str]) -> tuple[Inputs, Tensor]:
    """For a model that takes a dict."""
    x, y = _named_arrays(file, keys), _load_array(file, LABEL_NAMES)
    if len(y) != len(first_input(x)):
        raise InputError(f"{file}: its labels and its inputs differ in their numbers of rows.")
    with checks.naming_rows(lambda row: f"{file}, row {row}"):
        return floats_as(torch.float32, x), checks.checked_labels(torch.tensor(y))


def _of_tables(
    schema_file: Path, data: Path, settings: dict[str, Any], ids: Sequence[str]
) -> Iterator[Block]:
    from fedsim.data.tables.loader import read_new_rows
    from fedsim.data.tables.schema import read_schema

    keys = TableSettings.model_fields.keys() - {"header"}  # the schema's names tell a header
    reading = TableSettings(**{key: settings[key] for key in keys if key in settings})
    found = read_new_rows(str(data), read_schema(schema_file), reading, ids)
    for table, x, kept in found:
        places: Columns = {"file": [str(table.path)] * len(x)} if len(found) > 1 else {}
        columns = _beside(kept, places | {"line": table.lines.tolist()})
        for start in range(0, len(x), _TABLE_ROWS):
            rows = slice(start, start + _TABLE_ROWS)
            yield {name: cells[rows] for name, cells in columns.items()}, x[rows]


def _beside(ids: dict[str, Any], places: Columns) -> Columns:
    return ids | {name: cells for name, cells in places.items() if name not in ids}


def _array_places(file: Path, count: int, ids: Sequence[str]) -> Columns:
    kept = {}
    for name in ids:
        if (array := _load_array(file, [name], "biufUS")).shape not in ((count,), (count, 1)):
            raise InputError(f"--id: {name} in {file} should hold one value for each row.")
        try:
            array = np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
        except UnicodeDecodeError:
            raise InputError(f"--id: {name} in {file} holds bytes that are not UTF-8.") from None
        kept[name] = array.ravel().astype(str).tolist()
    return _beside(kept, {"row": range(count)})


def _of_array(file: Path, shape: tuple[int, ...], ids: Sequence[str]) -> Iterator[Block]:
    array: Any = read_leaf(file)[0].x if file.suffix.lower() == ".json" else _load_array(file)
    columns = _array_places(file, len(array), ids)
    for start in range(0, len(array), _ARRAY_ROWS):
        x = as_inputs(array[(rows := slice(start, start + _ARRAY_ROWS))])
        if [size for size in x.shape[1:] if size != 1] != [size for size in shape if size != 1]:
            raise InputError(f"{file} has rows of shape {tuple(x.shape[1:])}, not {shape}.")
        with checks.naming_rows([f"{file}, row {start + at}" for at in range(len(x))].__getitem__):
            checks.check_inputs(x)
        yield {name: cells[rows] for name, cells in columns.items()}, x.reshape(-1, *shape)


def _of_named_arrays(file: Path, keys: list[str], ids: Sequence[str]) -> Iterator[Block]:
    x = _named_arrays(file, keys)
    columns = _array_places(file, count := len(first_input(x)), ids)
    for start in range(0, count, _TEXT_ROWS):
        end = min(start + _TEXT_ROWS, count)
        yield (
            {n: cells[start:end] for n, cells in columns.items()},
            pick(x, torch.arange(start, end)),
        )


def _named_arrays(file: Path, keys: list[str]) -> Inputs:
    if file.suffix.lower() != ".npz":
        raise InputError(f"The model takes a dict. Give an NPZ file with the arrays {keys}.")
    x = {key: torch.from_numpy(_load_array(file, [key])) for key in keys}
    if len(set(map(len, x.values()))) > 1:
        raise InputError(f"{file}: its arrays {keys} differ in their numbers of rows.")
    with checks.naming_rows(lambda row: f"{file}, row {row}"):
        checks.check_inputs(x)
    return x


def _load_array(file: Path, wanted: Sequence[str] = INPUT_NAMES, kinds: str = "biuf") -> np.ndarray:
    check_npz_sizes([file])
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
        if not isinstance(array, np.ndarray):
            with array as archive:
                names = [name for name in archive if name in wanted or name.lower() in wanted]
                if len(names := names or list(archive) * (wanted is INPUT_NAMES)) != 1:
                    held = names or list(archive)
                    raise InputError(f"{file} should hold an array {wanted[0]}. It has {held}.")
                array = archive[names[0]]
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds a pickle" if "pickle" in str(error) else describe(error)
        raise InputError(f"{file} cannot be read: {cause}. Save an array of numbers.") from error
    if not array.ndim or not array.size or array.dtype.kind not in kinds:
        raise InputError(f"{file} holds no rows of numbers.")
    return array


def _of_images(files: list[Path], shape: Any, is_resized: bool) -> Iterator[Block]:
    for start in range(0, len(files), _ARRAY_ROWS):
        names = [str(file) for file in files[start : start + _ARRAY_ROWS]]
        stored = images.ImageFiles(list(map(Path, names)), shape, is_resized)
        with checks.naming_rows(names.__getitem__):
            x = as_inputs(stored[np.arange(len(names))])
        yield {"file": names}, x
