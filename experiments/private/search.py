"""Choosing settings by validation accuracy. The test images are never opened."""

import gzip
import tempfile
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

import fedsim

from .cases import Case
from .model import Edges


def climb(start: Case, moves: Mapping[str, float], accuracy: Callable[[Case], float]) -> Case:
    """Multiply each setting in turn by its factor, or else divide it, for as long as that helps."""
    best, highest = start, accuracy(start)
    for name, factor in moves.items():
        before = best
        for move in factor, 1 / factor:
            while True:
                trial = replace(best, **{name: getattr(best, name) * move})
                if (reached := accuracy(trial)) <= highest:
                    break
                best, highest = trial, reached
            if best != before:
                break
    return best


def validation_accuracy(case: Case, rows: TensorDataset) -> float:
    """`rows` are the `inputs_for` the case's model."""
    settings = tomllib.loads(case.to_toml())
    del settings["data"]["source"]
    settings["data"] |= {"validation_fraction": 0.1, "test_fraction": 0.0}
    if case.model == "edges":
        settings["model"]["name"] = "linear"
    with tempfile.TemporaryDirectory() as out:
        run = fedsim.simulate(fedsim.Experiment(**settings), clients=rows, out=out, verbose=False)
    accuracy = run.summary["validation_accuracy"]
    print(f"{case.name}, rate {case.rate}, clip {case.clip}: validation {accuracy:.2%}", flush=True)
    return accuracy


def inputs_for(model: str, rows: TensorDataset) -> TensorDataset:
    """`linear` on features that are computed once trains as `edges` does, in far less time."""
    if model != "edges":
        return rows
    images, labels = rows.tensors
    return TensorDataset(torch.cat(list(map(Edges(), images.split(1000)))), labels)


def training_images(folder: Path) -> TensorDataset:
    def read(name: str, header: int) -> torch.Tensor:
        content = gzip.decompress((folder / f"train-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    images, labels = read("images-idx3", header=16), read("labels-idx1", header=8)
    return TensorDataset(images.view(-1, 1, 28, 28) / 255, labels.long())
