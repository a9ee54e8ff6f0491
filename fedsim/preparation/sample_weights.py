"""From `client.sample_weights` to a weight for each row."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedsim.data.federation import ClientData, Federation
from fedsim.errors import InputError, describe

_KEY = "client.sample_weights"


def with_sample_weights(federation: Federation, setting: Any) -> Federation:
    """They multiply any weights that the source brought."""
    if setting is None:
        return federation
    train = federation.train
    if setting == "balanced":
        values = _balanced(train, _labels(federation), federation.target.outputs)
    elif isinstance(setting, list):
        values = _by_class(setting, _labels(federation), federation.target.classes)
    else:
        values = _from_file(setting, federation)
    weights = torch.from_numpy(values).to(torch.float32).to(train.device)
    if train.weights is not None:
        weights = weights * train.weights
    return replace(federation, train=replace(train, weights=weights))


def _labels(federation: Federation) -> np.ndarray:
    labels = federation.train.examples.labels
    if federation.target.kind != "class" or labels is None:
        raise InputError(f"{_KEY}: this needs class labels that are known before training.")
    return labels.cpu().numpy()


def _balanced(train: ClientData, labels: np.ndarray, classes: int) -> np.ndarray:
    """Within a client, each class that it holds weighs the same, and the mean weight is 1."""
    owners, rows = train.owners, train.rows[np.arange(train.offsets[-1])]
    cells, cell_of, counts = np.unique(
        owners * classes + labels[rows], return_inverse=True, return_counts=True
    )
    held = np.bincount(cells // classes, minlength=train.num_clients)
    weights = np.ones(len(labels))
    weights[rows] = train.sizes[owners] / (held[owners] * counts[cell_of])
    return weights


def _by_class(given: list[float], labels: np.ndarray, classes: tuple[str, ...]) -> np.ndarray:
    if len(given) != len(classes):
        raise InputError(
            f"{_KEY}: it has {len(given)} weights, but there are {len(classes)} classes: "
            f"{', '.join(classes[:20])}."
        )
    return np.array(given, dtype=float)[labels]


def _from_file(path: str, federation: Federation) -> np.ndarray:
    """It covers the source's rows in their order, without any separate test or validation set."""
    total = len(federation.train.examples)
    wanted = total - sum(len(getattr(federation, split).rows) for split in federation.separate)
    try:
        values = np.load(path, mmap_mode="r", allow_pickle=False)  # its shape is checked first
        if values.shape == (wanted,):
            values = np.asarray(values).astype(float, casting="same_kind")
    except (OSError, ValueError, TypeError, EOFError, AttributeError) as error:
        raise InputError(f"{_KEY}: {path} is no array of numbers: {describe(error)}.") from error
    if values.shape != (wanted,):
        raise InputError(f"{_KEY}: {path} has shape {values.shape}, but there are {wanted:,} rows.")
    if len(bad := np.flatnonzero(~(np.isfinite(values) & (values >= 0)))):
        raise InputError(
            f"{_KEY}: {path} has {values[bad[0]]} for row {bad[0]}. Weights are finite, from 0 up."
        )
    return np.concatenate([values, np.ones(total - wanted)])
