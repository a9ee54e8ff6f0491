"""The labelled rows that `fedsim evaluate` scores: new ones, or those that the run held out."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedsim.data import checks
from fedsim.data.builtin.sources import is_idx_folder
from fedsim.data.examples import Examples, Indices, Resident
from fedsim.data.federation import ClientData, Federation, Target
from fedsim.data.files.layouts import load_scored_files
from fedsim.data.paths import entries
from fedsim.data.rules import DataRules
from fedsim.data.source import Source
from fedsim.data.tables.files import is_table
from fedsim.data.tasks import TASKS
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.experiment.loader import anchored
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.experiment.settings import DataSettings
from fedsim.inputs import each_input
from fedsim.preparation.data import calls_code, load_federation, load_whole_source
from fedsim.preparation.objects import Objects
from fedsim.results.checkpoint import load_checkpoint, stored_rules
from fedsim.results.folder import CHECKPOINT
from fedsim.results.inference import input_shape, refuse_normalized, target_of
from fedsim.results.new_rows import labelled_arrays
from fedsim.results.run import SITE_COPY, Run
from fedsim.results.site_copy import TEST_ROWS, rows_digest
from fedsim.storage import load_state
from fedsim.user_code import split_reference

logger = logging.getLogger(__name__)

_CURE = "Name the rows to score: fedsim evaluate RUN DATA."
# The keys that say how a table's cells are written. The schema says the rest.
_READING = {"missing", "columns", "decimal", "day_first", "sheet", "drop_incomplete"}


def held_out_rows(run: Run, experiment: Experiment, run_code: bool) -> ClientData:
    """Read again from the run's source, which must not have changed."""
    data, is_deployed = experiment.data, "deployed" in run.summary
    if is_deployed and data.test and (run_code or not split_reference(data.test)):
        return new_rows(run, experiment, data.test)
    if data.source == FROM_PYTHON:
        raise InputError(f"{run.path}: its data was Python objects. {_CURE}")
    if (calls_code(data) or split_reference(data.partition or "")) and not run_code:
        raise InputError(
            f"{run.path}: finding its test set would run the code that its [data] table names. "
            "Add --run-code if you trust that file."
        )
    if run.summary["status"] == SITE_COPY:
        return _of_a_site(run, experiment)
    if is_deployed and ((run.path / "schema.json").exists() or data.source is None):
        raise InputError(f"{run.path}: its test rows are at the sites. {_CURE}")
    if (rules := stored_rules(run.path / CHECKPOINT)) is None:
        raise InputError(f"{run.path} has no {CHECKPOINT} to tell its test set by. {_CURE}")
    objects = Objects(data_rules=rules, stored_task=TASKS.get(target_of(run).kind))
    try:
        federation, _ = load_federation(data, objects, experiment.seed, torch.device("cpu"))
    except InputError as error:
        raise InputError(
            f"{run.path}: its test set cannot be read again: {error} {_CURE}"
        ) from error
    if is_deployed:
        if "test" not in federation.separate:
            raise InputError(f"{run.path}: its test rows are at the sites. {_CURE}")
    elif federation.fingerprint != _fingerprint(run):
        raise _changed(run, data)
    federation = _with_its_scales(run, federation)
    if federation.test is None:
        raise InputError(f"{run.path} has no test set. {_CURE}")
    return federation.test


def _with_its_scales(run: Run, federation: Federation) -> Federation:
    """A private run may have released its own, which are not those that reading finds."""
    if not (table := federation.open_scales):
        return federation
    from fedsim.data.tables.schema import read_schema  # imports pandas

    schema = read_schema(run.path / "schema.json")
    columns = *schema.features, *schema.labels
    scales = {column.name: {"shift": column.shift, "scale": column.scale} for column in columns}
    return table.applied(federation, scales, None)


def _fingerprint(run: Run) -> str:
    return load_checkpoint(run.path / CHECKPOINT)["identity"]["contents"]["the data"]


def _changed(run: Run, data: DataSettings) -> InputError:
    return InputError(
        f"{run.path}: {data.source} has changed since the run, so its test set cannot be found "
        f"again. {_CURE}"
    )


def _of_a_site(run: Run, experiment: Experiment) -> ClientData:
    if not (run.path / TEST_ROWS).exists():
        raise InputError(f"{run.path}: the site held out no test rows. {_CURE}")
    refuse_normalized(run)
    kept, data = load_state(run.path / TEST_ROWS), experiment.data
    objects = Objects(
        data_rules=DataRules(kept["data_rules"]), stored_task=TASKS.get(target_of(run).kind)
    )
    seed = experiment.seed if data.seed is None else data.seed
    examples = _finished(load_whole_source(data, objects, seed)).examples
    if kept["rows"].max() >= len(examples) or rows_digest(examples, kept["rows"]) != kept["digest"]:
        raise _changed(run, data)
    return _unowned(examples, kept["rows"])


def new_rows(run: Run, experiment: Experiment, name: str) -> ClientData:
    """Read as the run read its own. Of a source that has a test set, only that."""
    refuse_normalized(run)
    name, target = anchored("data.source", name, Path.cwd()), target_of(run)
    shape, path = input_shape(run), Path(name)
    is_files = path.is_absolute() and not split_reference(name) and not is_idx_folder(path)
    if (run.path / "schema.json").exists():
        source = _of_tables(run, experiment.data, name)
    elif is_table(name):
        raise InputError(f"{run.path} did not train on a table. Give it data of the same kind.")
    elif is_files and isinstance(shape, dict):
        source = Source(Resident(*labelled_arrays(path, list(shape))), target)
    elif is_files:
        keys = experiment.data.model_dump(include={"image_size", "ignore_values"})
        source = load_scored_files(name, target, shape, **keys)
    else:
        data = DataSettings(source=name, num_classes=experiment.data.num_classes)
        source = load_whole_source(data, Objects(), experiment.seed)
    count = len(source.examples)
    if source.test_rows:
        logger.info("%s has a test set, so only that is scored.", name)
    rows = _unowned(source.examples, np.arange(count - (source.test_rows or count), count))
    if _is_part_of(name, experiment.data) and len(rows.rows) != run.summary.get("test_examples"):
        logger.warning("%s is of the run's own source. Rows that it trained on flatter it.", name)
    return _fitting(rows, shape, target, name)


def _is_part_of(name: str, trained: DataSettings) -> bool:
    if not trained.source or name in (trained.test, trained.validation):
        return False
    return name == trained.source or any(map(Path(name).is_relative_to, entries(trained.source)))


def _of_tables(run: Run, trained: DataSettings, name: str) -> Source:
    from fedsim.data.tables.loader import load_table  # imports pandas
    from fedsim.data.tables.schema import read_schema
    from fedsim.data.tables.settings import TableSettings

    name, file = str(Path(name).absolute()), run.path / "schema.json"
    if Path(name).exists() and not is_table(name):
        raise InputError(f"{run.path} trained on a table, and {name} is none.")
    reading = trained.model_dump(include=_READING, exclude_none=True)
    if (columns := read_schema(file).columns)[:1] == ["column 0"]:  # a new header stands for these
        reading["columns"] = columns
    return _finished(load_table(name, TableSettings(**reading, schema=str(file))))


def _finished(source: Source) -> Source:
    return source.fit(np.arange(len(source.examples))) if source.fit else source


def _unowned(examples: Examples, rows: Indices) -> ClientData:
    return ClientData(examples, rows, np.array([0, len(rows)]))


def _fitting(rows: ClientData, shape: list | dict, target: Target, name: str) -> ClientData:
    """Refuses what is not the model's kind of row. Axes of length 1 do not count."""
    x, y = rows.sample(1)
    if isinstance(x, Tensor) != isinstance(shape, list) or (
        isinstance(x, dict) and x.keys() != set(shape)
    ):
        raise InputError(f"{name}: its inputs are not the model's, which are {shape}.")
    if isinstance(x, Tensor) and list(x.shape[1:]) != shape:
        if [n for n in x.shape[1:] if n != 1] != [n for n in shape if n != 1]:
            raise InputError(f"{name} has rows of shape {tuple(x.shape[1:])}, not {tuple(shape)}.")
        if isinstance(held := rows.examples, Resident):
            inputs = each_input(lambda tensor: tensor.reshape(-1, *shape), held.x)
            rows = replace(rows, examples=Resident(inputs, held.y))
    _check_labels(y if rows.examples.labels is None else rows.examples.labels, target, name)
    return rows


def _check_labels(y: Tensor, target: Target, name: str) -> None:
    is_whole, each = not y.is_floating_point(), y[0].numel()
    fits, wanted = {
        "class": (is_whole and y.ndim == 1, "one class, as an integer or a name"),
        "tokens": (is_whole and y.ndim == 2, "a vector of integers"),
        "pixels": (y.ndim > 2, "a mask of classes"),
        "labels": (each == target.outputs and 0 <= y.min() <= y.max() <= 1, "a 0 or 1 for each"),
    }.get(target.kind, (each == target.outputs and not is_whole, f"{target.outputs:,} floats"))
    if not fits:
        raise InputError(
            f"{name}: its labels are {y.dtype} of shape {tuple(y.shape[1:])}. For this run, a "
            f"row's label is {wanted}."
        )
    if target.kind in ("class", "tokens", "pixels"):
        numbers = checks.mask_labels(y, target.outputs) if target.kind == "pixels" else y
        if (largest := int(numbers.max())) >= target.outputs:
            raise InputError(
                f"{name} has the label {largest:,}, but the model's classes are 0 to "
                f"{target.outputs - 1:,}."
            )
