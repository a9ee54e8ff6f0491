"""The files of a run folder that are written whole."""

import json
import math
import platform
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

import fedsim
from fedsim.csv_text import as_text, csv_bytes
from fedsim.data.federation import Federation
from fedsim.evaluation.scores import Scores
from fedsim.files import write_atomically
from fedsim.results.run import FORMAT
from fedsim.storage import save_tensors

_version = cache(version)


def write_summary(folder: Path, facts: dict[str, Any]) -> None:
    versions = {
        "fedsim": fedsim.__version__,
        "python": platform.python_version(),
        **{package: _version(package) for package in ("torch", "flwr", "numpy")},
    }
    summary = {key: _finite_or_none(value) for key, value in facts.items()}
    text = json.dumps({"format": FORMAT, **summary, "versions": versions}, indent=2)
    write_atomically(folder / "summary.json", text + "\n")


def write_model(folder: Path, model: nn.Module) -> None:
    # Copies, because safetensors refuses tied weights, and `load_state_dict` wants every name.
    state = {name: t.to("cpu", copy=True) for name, t in model.state_dict().items()}
    save_tensors(folder / "model.safetensors", state)


def write_data_files(folder: Path, federation: Federation) -> None:
    if federation.schema:
        write_atomically(folder / "schema.json", json.dumps(federation.schema, indent=2) + "\n")
    counts, classes = federation.class_counts(), federation.target.classes
    if counts is None:
        counts, classes = np.zeros((len(federation.client_names or ()), 0), dtype=np.int64), ()
    # The prefix also keeps a spreadsheet from reading a class's name as a formula.
    header = ["client", *(f"class/{name}" for name in classes)]
    rows = ([_name(federation, client), *row] for client, row in enumerate(counts.tolist()))
    write_atomically(folder / "classes.csv", csv_bytes([header, *rows]))


def write_clients(
    folder: Path, federation: Federation, test: Scores | None, facts: dict[str, np.ndarray | None]
) -> None:
    """`facts` are further columns, with `rounds` among them. One value stands for every client."""
    train = federation.train
    metrics = test.by_client() if test else {"loss": None, "accuracy": None}
    given = {
        "examples": train.sizes,
        "rounds": None,  # for its place in the order
        "test_examples": test.data.sizes if test else np.zeros_like(train.sizes),
        **{f"test_{name}": values for name, values in metrics.items()},
    } | facts
    columns = {
        name: np.broadcast_to(np.nan if values is None else values, train.num_clients)
        for name, values in given.items()
    }
    is_listed = (columns["rounds"] > 0) | (columns["test_examples"] > 0)
    if (spent := facts.get("epsilon")) is not None and len(spent) == train.num_clients:
        is_listed |= spent > 0  # a deployed site may be charged for a reply that never came
    names = (_name(federation, client) for client in np.flatnonzero(is_listed).tolist())
    cells = (map(_finite_or_none, column[is_listed].tolist()) for column in columns.values())
    rows = zip(names, *cells, strict=True)
    write_atomically(folder / "clients.csv", csv_bytes([["client", *columns], *rows]))


def _name(federation: Federation, client: int) -> str:
    return as_text(federation.client_names[client]) if federation.client_names else str(client)


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
