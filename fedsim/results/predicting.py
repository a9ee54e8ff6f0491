"""`fedsim predict`: a run's model on new rows, in the labels' own names or units."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsim import models
from fedsim.data.federation import Target
from fedsim.errors import InputError
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.learning.csv_text import as_text
from fedsim.results.new_inputs import read_inputs
from fedsim.results.run import Run
from fedsim.terminal import printable
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)

Rows = list[list[Any]]


def predictions(run: Run, data: Path, client: str | None, run_code: bool) -> Iterator[Rows]:
    """Blocks of a table's rows, the first with its header."""
    target = Target(**run.summary["target"])
    if target.kind == "tokens":
        raise InputError(
            f"{run.path} predicts sequences. Use fedsim.load_run(path).model() from Python."
        )
    model = _model(run, client, run_code)
    is_first = True
    for places, x in read_inputs(run, data):
        columns = {name: list(map(_cell, cells)) for name, cells in places.items()}
        columns |= _predicted(model, x, target)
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


def _predicted(model: nn.Module, x: Tensor, target: Target) -> dict[str, list[Any]]:
    if x.is_floating_point():
        x = x.to(next(p for p in model.parameters() if p.requires_grad).dtype)
    try:
        with torch.no_grad():
            outputs = model(x).double().reshape(len(x), -1)
    except Exception as error:
        raise InputError(f"The model fails on these inputs: {describe_located(error)}") from error
    if target.kind == "number":
        values = outputs * target.scale + target.shift
        names = [f"prediction/{at}" for at in range(target.outputs)]
        names = names if len(names) > 1 else ["prediction"]
        return {
            n: [f"{v:.9g}" for v in row] for n, row in zip(names, values.T.tolist(), strict=True)
        }
    chances = outputs[:, : target.outputs].softmax(dim=1)
    labels = list(map(_cell, target.classes))
    return {"prediction": [labels[at] for at in chances.argmax(dim=1).tolist()]} | {
        f"probability/{printable(name)}": [f"{chance:.6g}" for chance in row]
        for name, row in zip(target.classes, chances.T.tolist(), strict=True)
    }


def _cell(value: str | int) -> str | int:
    """A label such as -1 is a number, not a formula."""
    if isinstance(value, int) or re.fullmatch(r"[+-]?[0-9]+(\.[0-9]+)?", value):
        return value
    return as_text(printable(value))
