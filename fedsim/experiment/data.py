"""The `[data]` table."""

from typing import Annotated, Literal

from pydantic import Field

from fedsim.experiment.sections import Count, Fraction, Positive
from fedsim.experiment.tables import TableSettings


class DataSettings(TableSettings):
    source: str | None = None
    """`digits`, `fashion-mnist`, `mnist`, a file, a folder, or `file.py:function`."""
    folder: str | None = None
    """Where a built-in source's files are. With it, nothing is downloaded."""
    num_classes: Annotated[int, Field(ge=2, le=1_000_000)] | None = None
    """How many classes or tokens numbered labels stand for. By default, the largest plus one."""
    normalize: bool = False
    """Standardise each channel by the training rows' mean and deviation."""
    clients: Count | None = None
    """How many clients share the training rows. 10, unless the source has clients of its own."""
    partition: Literal["iid", "dirichlet", "shards", "quantity", "natural"] | None = None
    """How the rows are divided. `natural` if the source has clients of its own, else `iid`."""
    alpha: Positive = 0.5
    """The concentration for `dirichlet` and `quantity`. Smaller is more skewed."""
    shards_per_client: Count = 2
    """For `shards`."""
    test_fraction: Fraction = 0.2
    """The share of each client's rows held out for testing, if the source has no test set."""
    validation_fraction: Fraction = 0.0
    """The share of each client's training rows held out for tuning."""
