"""`fedsim predict`: a run's model on new rows, in the labels' own names or units."""

import json
import logging
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim import models
from fedsim.clients.methods.fedem import Mixture
from fedsim.csv_text import as_text
from fedsim.data import checks
from fedsim.data.federation import Target
from fedsim.data.files import images
from fedsim.data.files.arrays import check_npz_sizes
from fedsim.data.files.parts import as_inputs
from fedsim.data.tables.files import is_table
from fedsim.data.tables.settings import TableSettings
from fedsim.errors import InputError, describe
from fedsim.evaluation.calling import adapt, find_convention
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.inputs import Inputs, floats_as, pick
from fedsim.kernels import HALF
from fedsim.results.run import Run
from fedsim.terminal import printable
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)


Rows = list[list[Any]]

Block = tuple[dict[str, Sequence[Any]], Inputs]  # columns that say where each row is, and inputs

_TABLE_ROWS, _ARRAY_ROWS, _TEXT_ROWS = 4096, 128, 8
_INPUT_NAMES = ("x", "images", "inputs", "features")


def predictions(run: Run, data: Path, client: str | None, run_code: bool) -> Iterator[Rows]:
    """Blocks of a table's rows, the first with its header."""
    target = Target(**run.summary["target"])
    model, is_first = _model(run, client, run_code), True
    for places, x in _read_inputs(run, data):
        columns = {name: list(map(_cell, cells)) for name, cells in places.items()}
        columns |= _predicted(_outputs(model, x, target, is_first), target)
        yield [list(columns)] * is_first + list(map(list, zip(*columns.values(), strict=True)))
        is_first = False


def _model(run: Run, client: str | None, run_code: bool) -> nn.Module:
    name = run.settings["model"]["name"]
    if name == FROM_PYTHON:
        raise InputError(
            f"{run.path}: its model was a Python object. Use fedsim.load_run(path).model(factory)."
        )
    if name not in models.BUILT_IN and not run_code:
        raise InputError(
            f"{run.path}: making its model would run the code in {name}. Add --run-code if you "
            "trust that file."
        )
    if client is None and run.summary["has_local_layers"]:
        raise InputError(f"{run.path}: each client has a model of its own. Pick one with --client.")
    if client is None and (run.path / "clients.safetensors").exists():
        logger.warning("This is the shared model. --client NAME picks a client's personal one.")
    return run.model(client=client, run_code=run_code)


@torch.no_grad()
def _outputs(model: nn.Module, x: Inputs, target: Target, is_first: bool) -> Tensor:
    types = [parameter.dtype for parameter in model.parameters() if parameter.requires_grad]
    x = floats_as(torch.float64 if torch.float64 in types else torch.float32, x)
    try:
        if is_first:
            half = next((p.dtype for p in model.parameters() if p.dtype in HALF), None)
            pair = pick(x, torch.zeros(2, dtype=torch.int64))
            for each in model.components if isinstance(model, Mixture) else [model]:
                convention = find_convention(each, pair, None, target, half)
                if convention.takes_labels:
                    raise InputError("It writes sequences. Use run.model().generate from Python.")
                adapt(each, convention).eval()
        return model(x).double()
    except Exception as error:
        raise InputError(f"The model fails on these inputs: {describe_located(error)}") from error


def _predicted(outputs: Tensor, target: Target) -> dict[str, list[Any]]:
    if target.kind in ("tokens", "pixels"):
        best = outputs.argmax(dim=2 if target.kind == "tokens" else 1)
        return {"prediction": [json.dumps(row, separators=(",", ":")) for row in best.tolist()]}
    outputs = outputs.reshape(len(outputs), -1)
    if target.kind in ("number", "image"):
        values = outputs * target.scale + target.shift
        names = [f"prediction/{at}" for at in range(target.outputs)]
        names = names if len(names) > 1 else ["prediction"]
        return {
            n: [f"{v:.9g}" for v in row] for n, row in zip(names, values.T.tolist(), strict=True)
        }
    if target.kind == "labels":
        named = list(map(printable, target.classes)) or range(target.outputs)
        classes, probabilities = tuple(map(str, named)), outputs.sigmoid()
        chosen = [
            json.dumps(list(compress(named, row)), separators=(",", ":"), ensure_ascii=False)
            for row in (outputs > 0).tolist()
        ]
    else:
        classes, probabilities = target.classes, outputs[:, : target.outputs].softmax(dim=1)
        labels: list[Any] = list(map(_cell, classes))
        chosen = [labels[at] for at in probabilities.argmax(dim=1).tolist()]
    return {"prediction": chosen} | {
        f"probability/{printable(name)}": [f"{p:.6g}" for p in row]
        for name, row in zip(classes, probabilities.T.tolist(), strict=True)
    }


def _cell(value: str | int) -> str | int:
    """A label such as -1 is a number, not a formula."""
    if isinstance(value, int) or re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?", value):
        return value
    return as_text(printable(value))


def _read_inputs(run: Run, data: Path) -> Iterator[Block]:
    """New rows, read as the run read the ones that it trained on."""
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
        return _of_named_arrays(data, list(shape))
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


def _of_named_arrays(file: Path, keys: list[str]) -> Iterator[Block]:
    if file.suffix.lower() != ".npz":
        raise InputError(f"The model takes a dict. Give an NPZ file with the arrays {keys}.")
    arrays = {key: _load_array(file, [key]) for key in keys}
    if len(lengths := set(map(len, arrays.values()))) > 1:
        raise InputError(f"{file}: its arrays {keys} differ in their numbers of rows.")
    for start in range(0, count := lengths.pop(), _TEXT_ROWS):
        rows = range(start, min(start + _TEXT_ROWS, count))
        x = {key: torch.tensor(array[start : rows.stop]) for key, array in arrays.items()}
        with checks.naming_rows([f"{file}, row {row}" for row in rows].__getitem__):
            checks.check_inputs(x)
        yield {"row": rows}, x


def _load_array(file: Path, wanted: Sequence[str] = _INPUT_NAMES) -> np.ndarray:
    check_npz_sizes([file])
    try:
        array = np.load(file, mmap_mode="r", allow_pickle=False)
        if not isinstance(array, np.ndarray):
            with array as archive:
                names = [name for name in archive if name in wanted or name.lower() in wanted]
                if len(names := names or list(archive) * (wanted is _INPUT_NAMES)) != 1:
                    held = names or list(archive)
                    raise InputError(
                        f"{file} should hold the inputs as {wanted[0]}. It has {held}."
                    )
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
