"""Reading new rows as a run read the ones that it trained on."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from fedsim.data import checks
from fedsim.data.files import images
from fedsim.data.files.parts import as_inputs
from fedsim.data.tables.files import is_table
from fedsim.data.tables.settings import TableSettings
from fedsim.errors import InputError, describe
from fedsim.results.run import Run

Block = tuple[dict[str, Sequence[Any]], Tensor]  # columns that say where each row is, and inputs

_TABLE_ROWS, _ARRAY_ROWS = 4096, 128


def read_inputs(run: Run, data: Path) -> Iterator[Block]:
    settings = run.settings["data"]
    if settings.get("normalize"):
        raise InputError(
            f"{run.path} used data.normalize, whose means are not saved, so new rows cannot be "
            "scaled alike. Train without it."
        )
    if (run.path / "schema.json").exists():
        return _of_tables(run.path / "schema.json", data, settings)
    if not data.exists():
        raise InputError(f"There is no file or folder {data}.")
    if not isinstance(shape := run.summary["input_shape"], list):
        raise InputError(f"{run.path} takes a dict of inputs. Use fedsim.load_run(path).model().")
    if data.suffix.lower() in (".npz", ".npy"):
        return _of_array(data, tuple(shape))
    files = sorted(filter(images.is_image, data.rglob("*") if data.is_dir() else [data]))
    if files and len(shape) == 3 and shape[0] in (1, 3):
        return _of_images(files, tuple(shape), is_resized=bool(settings.get("image_size")))
    cause = "did not train on a table" if is_table(str(data)) else f"cannot score {data}"
    raise InputError(
        f"{run.path} {cause}. Give it an NPZ file whose x has rows of shape {tuple(shape)}"
        f"{', or images' * (len(shape) == 3)}."
    )


def _of_tables(schema_file: Path, data: Path, settings: dict[str, Any]) -> Iterator[Block]:
    from fedsim.data.tables.loader import read_new_rows
    from fedsim.data.tables.schema import read_schema

    keys = TableSettings.model_fields.keys() - {"header"}  # the schema's names tell a header
    reading = TableSettings(**{key: settings[key] for key in keys if key in settings})
    found = read_new_rows(str(data), read_schema(schema_file), reading)
    for table, x in found:
        for start in range(0, len(x), _TABLE_ROWS):
            lines = table.lines[start : start + _TABLE_ROWS].tolist()
            files = {"file": [str(table.path)] * len(lines)} if len(found) > 1 else {}
            yield files | {"line": lines}, x[start : start + _TABLE_ROWS]


def _of_array(file: Path, shape: tuple[int, ...]) -> Iterator[Block]:
    array = _load_array(file)
    for start in range(0, len(array), _ARRAY_ROWS):
        x = as_inputs(array[start : start + _ARRAY_ROWS])
        if [size for size in x.shape[1:] if size != 1] != [size for size in shape if size != 1]:
            raise InputError(f"{file} has rows of shape {tuple(x.shape[1:])}, not {shape}.")
        rows = range(start, start + len(x))
        with checks.naming_rows([f"{file}, row {row}" for row in rows].__getitem__):
            checks.check_inputs(x)
        yield {"row": rows}, x.reshape(-1, *shape)


def _load_array(file: Path) -> np.ndarray:
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
        if not isinstance(array, np.ndarray):
            with array as archive:
                names = [n for n in archive if n.lower() in ("x", "images", "inputs", "features")]
                if len(names := names or list(archive)) != 1:
                    raise InputError(f"{file} should hold the inputs as x. It has {names}.")
                array = archive[names[0]]
    except InputError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it holds a pickle" if "pickle" in str(error) else describe(error)
        raise InputError(f"{file} cannot be read: {cause}. Save an array of numbers.") from error
    if not array.ndim or not array.size or array.dtype.kind not in "biuf":
        raise InputError(f"{file} holds no rows of numbers.")
    return array


def _of_images(files: list[Path], shape: Any, is_resized: bool) -> Iterator[Block]:
    for start in range(0, len(files), _ARRAY_ROWS):
        names = [str(file) for file in files[start : start + _ARRAY_ROWS]]
        stored = images.ImageFiles(list(map(Path, names)), shape, is_resized)
        with checks.naming_rows(names.__getitem__):
            x = as_inputs(stored[np.arange(len(names))])
        yield {"file": names}, x
