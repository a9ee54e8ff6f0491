"""What a run says that it read."""

import torch
from torch import Tensor

from fedsim.data.examples import Resident
from fedsim.data.federation import Target
from fedsim.data.source import Source
from fedsim.data.wording import counted


def describe_source(source: Source) -> str:
    rows = f"{source.train_rows:,} rows"
    if source.num_clients is not None:
        rows += f" of {counted(source.num_clients, 'client')}"
    for count, use in (source.validation_rows, "validation"), (source.test_rows, "testing"):
        rows += f", {count:,} for {use}" if count else ""
    x, _ = source.examples.take(torch.zeros(1, dtype=torch.int64))
    inputs = _form(x) if isinstance(x, Tensor) else ", ".join(f"{k} {_form(x[k])}" for k in x)
    weights = "" if source.weights is None else "; a weight for each row"
    manner = "" if isinstance(source.examples, Resident) else " Rows are read or made when needed."
    return f"Data: {rows}; inputs {inputs}; {_asked_for(source.target)}{weights}.{manner}"


def _form(x: Tensor) -> str:
    return f"{'x'.join(map(str, x.shape[1:])) or 'one'} {str(x.dtype).removeprefix('torch.')}"


def _asked_for(target: Target) -> str:
    if target.kind == "number":
        return f"{counted(target.outputs, 'number')} to predict"
    return f"{target.outputs:,} classes" + " for each token" * (target.kind == "tokens")
