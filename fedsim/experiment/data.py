"""The `[data]` table."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from fedsim.experiment.sections import Count, Fraction, Positive, Section
from fedsim.experiment.tables import TableSettings
from fedsim.user_code import split_reference

PARTITIONS = ("iid", "dirichlet", "shards", "quantity", "natural")


def _check_partition(name: str) -> str:
    if name not in PARTITIONS and not split_reference(name):
        known = ", ".join(map(repr, PARTITIONS))
        raise ValueError(f'should be {known} or "file.py:function", not {name!r}')
    return name


class SyntheticSettings(Section):
    alpha: Annotated[float, Field(ge=0, le=1000)] = 1.0
    """The deviation of the mean of a client's rule. As in the original, it changes no label."""
    beta: Annotated[float, Field(ge=0, le=1000)] = 1.0
    """The deviation of the mean of a client's inputs."""
    rows: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """How many rows each client has. By default, a long-tailed number from 50 up."""


class DataSettings(TableSettings):
    source: str | None = None
    """A built-in name, or your own file, folder or glob. Required, unless Python passes data."""
    folder: str | None = None
    """Where a built-in source's files are. With it, nothing is downloaded."""
    synthetic: SyntheticSettings | None = None
    """The settings of the source `synthetic`."""
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The side of the square to which a folder's images are scaled and cut."""
    num_classes: Annotated[int, Field(ge=2, le=1_000_000)] | None = None
    """How many classes or tokens numbered labels stand for. By default, the largest plus one."""
    classes: Annotated[list[str], Field(min_length=2)] | None = None
    """The classes in order, where images or arrays name theirs. By default, training's."""
    normalize: bool = False
    """Standardise each channel by the training rows' mean and deviation."""
    augment: list[Literal["crop", "flip"]] | None = None
    """Shift and mirror the training images at random, anew for each step."""
    clients: Count | None = None
    """How many clients share the training rows. 10, unless the source has clients of its own."""
    partition: Annotated[str, AfterValidator(_check_partition)] | None = None
    """How the rows are divided. `natural` if the source has clients of its own, else `iid`."""
    alpha: Positive = 0.5
    """The concentration for `dirichlet` and `quantity`. Smaller is more skewed."""
    shards_per_client: Count = 2
    """For `shards`: how many runs of rows, sorted by label, each client gets."""
    test_fraction: Fraction = 0.2
    """The chance that a row is held out for testing, if the source has no test set."""
    validation_fraction: Fraction = 0.0
    """The chance that one of the other rows is held out for tuning."""
