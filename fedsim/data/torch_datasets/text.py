"""Tokenised texts of unequal lengths. They are kept as they are, and padded for each batch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from fedsim.data.checks import BadRow, check_inputs, checked_labels, float_type, naming_rows
from fedsim.data.examples import TEXT_KEYS, Block, Moment, OnDemand, Resident, join_blocks
from fedsim.data.federation import Indices
from fedsim.data.torch_datasets.items import item_tensors
from fedsim.errors import InputError
from fedsim.inputs import Inputs, each_input, input_tensors
from fedsim.randomness import seeded_globals, stream
from fedsim.user_code import describe_located


@dataclass(frozen=True)
class Texts:
    """Each row is a block of its own."""

    rows: list[Block]

    @property
    def is_ragged(self) -> bool:
        return len({_lengths(*row) for row in self.rows}) > 1

    @property
    def seen_labels(self) -> Tensor:
        """Those of tokens as one long row."""
        labels = [y for _, y in self.rows]
        return torch.cat(labels, dim=int(_has_tokens(labels[0])))

    def examples(self) -> OnDemand:
        def read(rows: Indices, moment: Moment | None) -> Block:
            return join_blocks([self.rows[row] for row in rows.tolist()])

        digest = hashlib.sha256(b"".join(Resident(*row).digest() for row in self.rows)).digest()
        labels = None if _has_tokens(self.rows[0][1]) else self.seen_labels
        longest = max(max(_lengths(*row)) for row in self.rows)
        return OnDemand(read, len(self.rows), labels, digest, longest=longest)


def read_texts(datasets: Sequence[tuple[str, Any]], seed: int) -> Texts | None:
    """All rows of these named data sets, if they are what a tokenizer gives."""
    if any(isinstance(dataset, IterableDataset) for _, dataset in datasets):
        return None
    rows: list[Block] = []
    try:
        with seeded_globals(stream(seed, "read texts"), torch.device("cpu")):
            for name, dataset in datasets:
                for row in range(len(dataset)):
                    with naming_rows(lambda _: f"{name}, row {row}"):  # noqa: B023
                        rows.append(_read(dataset, row, rows[0] if rows else None))
                    if len(rows) == 1 and not _is_text(rows[0][0]):
                        return None
    except InputError:
        if Texts(rows).is_ragged:
            raise
        return None  # the usual reader decides what a bad row means
    return Texts(_with_checked_labels(rows)) if rows else None


def _is_text(x: Inputs) -> bool:
    is_tokenized = isinstance(x, dict) and x.keys() >= TEXT_KEYS
    return is_tokenized and all(tensor.ndim <= 2 for tensor in input_tensors(x))


def _read(dataset: Any, row: int, first: Block | None) -> Block:
    try:
        x, y = item_tensors(dataset[row])
    except BadRow:
        raise
    except Exception as error:
        raise BadRow(f"cannot be read ({describe_located(error)}).") from error
    if first and _form(x, y) != _form(each_input(lambda t: t[0], first[0]), first[1]):
        raise BadRow(
            f"the item has {_form(x, y)}, which is not what earlier ones have. Give every item the "
            "same parts."
        )
    return each_input(lambda tensor: tensor[None], x), y[None]


def _form(x: Any, y: Tensor) -> str:
    """All but the lengths."""
    named = {"input": x} if isinstance(x, Tensor) else dict(sorted(x.items()))
    parts = [f"{key} of {t.dtype} with {t.ndim} axes" for key, t in named.items()]
    return ", ".join([*parts, "a float label" if y.is_floating_point() else "an integer label"])


def _with_checked_labels(rows: list[Block]) -> list[Block]:
    has_tokens = any(_has_tokens(y) and y.shape[1] > 1 for _, y in rows)
    checked = []
    for number, (x, y) in enumerate(rows):
        with naming_rows(lambda _: f"Text {number} of all the data sets"):  # noqa: B023
            check_inputs(x)
            if has_tokens:  # twice over, so that the label of a lone token is not taken for a class
                y = checked_labels(y.reshape(1, -1).repeat(1, 2))[:, : y.numel()]
            else:
                y = checked_labels(y, float_type(x))
        checked.append((x, y))
    if not has_tokens and len({y.shape for _, y in checked}) > 1:
        raise InputError("The texts' labels are floats of different shapes. Give each as many.")
    return checked


def _has_tokens(y: Tensor) -> bool:
    return y.ndim == 2 and not y.is_floating_point()


def _lengths(x: Any, y: Tensor) -> tuple[int, ...]:
    return tuple(sorted(t.shape[1] for t in (*input_tensors(x), y) if t.ndim == 2)) or (0,)
