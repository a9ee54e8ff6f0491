"""The files of a run folder that are written whole."""

import json
import math
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from torch import nn

import fedsim
from fedsim.data.federation import ClientData, Federation, Indices
from fedsim.files import write_atomically
from fedsim.results.run import FORMAT
from fedsim.results.tables import csv_bytes
from fedsim.server.evaluation import Scores


def write_summary(folder: Path, facts: dict[str, Any]) -> None:
    versions = {
        "fedsim": fedsim.__version__,
        "python": platform.python_version(),
        **{package: version(package) for package in ("torch", "flwr", "numpy")},
    }
    summary = {key: _finite_or_none(value) for key, value in facts.items()}
    text = json.dumps({"format": FORMAT, **summary, "versions": versions}, indent=2)
    write_atomically(folder / "summary.json", text + "\n")


def write_model(folder: Path, model: nn.Module) -> None:
    # Copies, because safetensors refuses tied weights, and `load_state_dict` wants every name.
    state = {name: t.to("cpu", copy=True).contiguous() for name, t in model.state_dict().items()}
    write_atomically(folder / "model.safetensors", safetensors.torch.save(state))


def write_classes(folder: Path, federation: Federation) -> None:
    train = federation.train
    counts = np.zeros((train.num_clients, len(federation.classes)), dtype=np.int64)
    np.add.at(counts, (train.owners, train.y.cpu().numpy()[train.rows]), 1)
    # The prefix also keeps a spreadsheet from reading a class's name as a formula.
    header = ["client", *(f"class/{name}" for name in federation.classes)]
    rows = ([client, *row] for client, row in enumerate(counts.tolist()))
    write_atomically(folder / "classes.csv", csv_bytes([header, *rows]))


def write_clients(
    folder: Path,
    train: ClientData,
    rounds_trained: Indices,
    test: Scores | None,
    epsilons: np.ndarray | None,
) -> None:
    unmeasured = np.full(train.num_clients, np.nan)
    columns = {
        "client": np.arange(train.num_clients),
        "examples": train.sizes,
        "rounds": rounds_trained,
        "test_examples": test.data.sizes if test else np.zeros_like(rounds_trained),
        "test_loss": test.by_client(test.losses) if test else unmeasured,
        "test_accuracy": test.by_client(test.hits) if test else unmeasured,
        "epsilon": unmeasured if epsilons is None else np.broadcast_to(epsilons, train.num_clients),
    }
    listed = (columns["rounds"] > 0) | (columns["test_examples"] > 0)
    cells = (map(_finite_or_none, column[listed].tolist()) for column in columns.values())
    write_atomically(folder / "clients.csv", csv_bytes([columns, *zip(*cells, strict=True)]))


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
