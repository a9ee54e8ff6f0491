"""The files of a run folder that are written whole."""

import json
import logging
import math
import platform
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch import Tensor, nn

import fedsim
from fedsim.csv_text import as_text, csv_bytes
from fedsim.data.federation import Federation
from fedsim.evaluation.calling import convention_of, eager
from fedsim.evaluation.hugging_face import is_peft
from fedsim.evaluation.scores import Scores
from fedsim.files import write_atomically
from fedsim.learning.state import frozen_parameters, trainable
from fedsim.results.run import FORMAT
from fedsim.storage import load_tensors, save_tensors
from fedsim.vmap.inspection import backbone

logger = logging.getLogger(__name__)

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


def write_model(folder: Path, model: nn.Module, save_frozen: bool | None = None) -> None:
    """`save_frozen` is the experiment's key."""
    frozen, state = frozen_parameters(model), model.state_dict()
    is_whole = saves_whole(model, save_frozen)
    # Copies, because safetensors refuses tied weights, and `load_state_dict` wants every name.
    state = {n: t.to("cpu", copy=True) for n, t in state.items() if is_whole or n not in frozen}
    files = ["model.safetensors", "trained.safetensors"]
    written, stale = files if is_whole else reversed(files)
    save_tensors(folder / written, state)
    (folder / stale).unlink(missing_ok=True)
    if size := unasked_bytes(model, save_frozen):
        logger.info(
            "%s holds %.0f MB of frozen parameters. save_frozen = false leaves them out.",
            *(written, size / 1e6),
        )
    if is_peft(eager(model)):
        _write_adapter(folder / "adapter", eager(model))


def saves_whole(model: nn.Module, save_frozen: bool | None) -> bool:
    """A Hugging Face model's base can be had again by its name."""
    if not frozen_parameters(model):
        return True
    return not convention_of(model).is_hugging_face if save_frozen is None else save_frozen


def unasked_bytes(model: nn.Module, save_frozen: bool | None) -> int:
    """Of a large frozen base that is saved only because that is the default."""
    is_unasked = save_frozen is None and saves_whole(model, save_frozen)
    return sum(parameter.nbytes for parameter in backbone(model).values()) * is_unasked


def _write_adapter(folder: Path, model: Any) -> None:
    with TemporaryDirectory() as scratch:
        # Left to decide about the embeddings, PEFT would ask the Hub for the base's settings.
        model.save_pretrained(scratch, save_embedding_layers=False)
        for file in Path(scratch).rglob("adapter_*"):
            (target := folder / file.relative_to(scratch)).parent.mkdir(exist_ok=True, parents=True)
            write_atomically(target, file.read_bytes())
    saved = (t for file in folder.rglob("*.safetensors") for t in load_tensors(file).values())
    if sum(map(Tensor.numel, saved)) < sum(map(Tensor.numel, trainable(model).values())):
        logger.warning(
            "%s lacks some of what trained, which is not PEFT's. Name those layers in the "
            "adapter's modules_to_save, or load the model with run.model.",
            folder,
        )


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
    folder: Path,
    federation: Federation,
    test: Scores | None,
    facts: dict[str, np.ndarray | None],
    lists_all: bool = False,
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
    is_listed = (columns["rounds"] > 0) | (columns["test_examples"] > 0) | lists_all
    spent = None if lists_all else facts.get("epsilon")
    if spent is not None and len(spent) == train.num_clients:
        is_listed |= spent > 0  # a client may be charged for a reply that never came
    names = (_name(federation, client) for client in np.flatnonzero(is_listed).tolist())
    cells = (map(_finite_or_none, column[is_listed].tolist()) for column in columns.values())
    rows = zip(names, *cells, strict=True)
    write_atomically(folder / "clients.csv", csv_bytes([["client", *columns], *rows]))


def _name(federation: Federation, client: int) -> str:
    return as_text(federation.client_names[client]) if federation.client_names else str(client)


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
