"""The items of a torch data set, as checked tensors."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.data.checks import BadRow, check_inputs, checked_labels, float_type
from fedsim.data.on_demand import Block
from fedsim.inputs import Inputs
from fedsim.user_code import describe_located

_LABEL_KEYS = ("labels", "label")  # Hugging Face's


class Collator:
    """Makes blocks of rows, and holds every row to the shapes and types of the first."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[tuple[int, ...], Any]] = {}

    def stack(self, items: Iterable[Any]) -> Block | None:
        """None if there are no items."""
        inputs: list[Any] = []
        labels: list[Tensor] = []
        try:
            for item in items:
                x, y = _tensors(item)
                self._compare(x, y, row_axes=0)
                inputs.append(x)
                labels.append(y.reshape(1) if y.numel() == 1 else y)
        except BadRow as error:
            raise BadRow(str(error), len(inputs)) from error
        except Exception as error:
            raise BadRow(f"cannot be read ({describe_located(error)}).", len(inputs)) from error
        if not inputs:
            return None
        if isinstance(inputs[0], Tensor):
            return _checked(torch.stack(inputs), torch.stack(labels))
        columns = {key: torch.stack([x[key] for x in inputs]) for key in inputs[0]}
        return _checked(columns, torch.stack(labels))

    def accept(self, x: Tensor, y: Tensor) -> Block:
        """Rows that are stacked already."""
        self._compare(x, y, row_axes=1)
        return _checked(x.detach().cpu(), y.detach().cpu())

    def _compare(self, x: Inputs, y: Tensor, row_axes: int) -> None:
        named = {"input": x} if isinstance(x, Tensor) else {f"input {k!r}": x[k] for k in x}
        found: dict[str, Any] = {n: (tuple(t.shape[row_axes:]), t.dtype) for n, t in named.items()}
        shape = y.shape[row_axes:]
        kind = "a float" if y.is_floating_point() else "an integer"
        found["label"] = (() if shape.numel() == 1 else tuple(shape), kind)
        first = self._first = self._first or found
        if found == first:
            return
        if found.keys() != first.keys():
            raise BadRow(
                f"the item has {', '.join(found)}, but earlier ones have {', '.join(first)}. "
                "Give every item the same parts."
            )
        name = next(name for name in found if found[name] != first[name])
        if found[name][0] != first[name][0]:
            raise BadRow(
                f"the {name} has shape {found[name][0]}, but earlier ones have {first[name][0]}. "
                "Resize or pad them to one shape."
            )
        raise BadRow(
            f"the {name} is {found[name][1]}, but the first is {first[name][1]}. "
            "Convert them to one type."
        )


def _checked(x: Inputs, y: Tensor) -> Block:
    check_inputs(x)
    return x, checked_labels(y, float_type(x))


def _tensors(item: Any) -> Block:
    if isinstance(item, Mapping) and (key := next((k for k in _LABEL_KEYS if k in item), None)):
        item = {name: value for name, value in item.items() if name != key}, item[key]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise BadRow(
            "the item is not a pair. A data set must yield (input, label), or a dict with 'labels'."
        )
    x, y = item
    if not isinstance(x, Mapping):
        return _copy(x, "input"), _copy(y, "label")
    if not x or not all(isinstance(key, str) for key in x):
        raise BadRow("the input is a dict that is empty, or has a key that is not a string.")
    return {key: _copy(value, f"input {key!r}") for key, value in x.items()}, _copy(y, "label")


def _copy(value: Any, role: str) -> Tensor:
    """A copy, because a data set may fill the same buffer for every row."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    try:
        # torch refuses the negative strides of a flipped array.
        return torch.tensor(value.copy() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadRow(
            f"the {role} is a {type(value).__name__} that torch cannot make a tensor of. "
            "Have the data set yield tensors, arrays or numbers."
        ) from error
