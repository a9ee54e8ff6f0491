"""A site's half of a private statistic: from its own rows to a noised vector.

A row adds a vector of norm at most `sensitivity`, whatever its values and whatever the query's
fields. So a site need not trust whoever sent the query. A unit with several rows, which is a person
or a whole client, adds the mean of their vectors, and that is no longer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, model_validator

from fedsim.data.federation import Indices
from fedsim.dpsgd.noise import NoiseSource


class _Query(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    columns: Annotated[list[NonNegativeInt], Field(min_length=1)]


class Histograms(_Query):
    """For each column, the counts below its first edge, from each edge to the next, and from its
    last up. A missing value, which is NaN, counts nowhere.
    """

    kind: Literal["histograms"] = "histograms"
    edges: list[list[float]]  # for each of `columns`

    @model_validator(mode="after")
    def _check_edges(self) -> Self:
        if len(self.edges) != len(self.columns) or any(e != sorted(e) for e in self.edges):
            raise ValueError("each column needs its edges, in ascending order")
        return self

    @property
    def sensitivity(self) -> float:
        return math.sqrt(len(self.columns))

    @property
    def lengths(self) -> list[int]:
        return [len(edges) + 1 for edges in self.edges]

    def of_column(self, place: int, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        edges = self.edges[place]
        return np.bincount(np.searchsorted(edges, values, side="right"), weights, len(edges) + 1)


class Moments(_Query):
    """For each column, the sums of 1, u and 2u^2 - 1 over the values that are not missing.

    u is the value's distance from the centre, in radii, clipped to [-1, 1].
    """

    kind: Literal["moments"] = "moments"
    centres: list[float]
    radii: list[Annotated[float, Field(gt=0)]]

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not len(self.columns) == len(self.centres) == len(self.radii):
            raise ValueError("each column needs a centre and a radius")
        return self

    @property
    def sensitivity(self) -> float:
        return math.sqrt(3 * len(self.columns))

    @property
    def lengths(self) -> list[int]:
        return [3] * len(self.columns)

    @np.errstate(over="ignore")
    def of_column(self, place: int, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        u = ((values - self.centres[place]) / self.radii[place]).clip(-1, 1)
        return np.array([weights.sum(), weights @ u, weights @ (2 * u**2 - 1)])


Query = Annotated[Histograms | Moments, Field(discriminator="kind")]


@dataclass(frozen=True)
class Noised:
    vector: np.ndarray
    deviation: float  # of the noise in each entry

    def __add__(self, other: "Noised") -> "Noised":
        return Noised(self.vector + other.vector, math.hypot(self.deviation, other.deviation))

    def by_column(self, query: Query) -> list[np.ndarray]:
        return np.split(self.vector, np.cumsum(query.lengths)[:-1])


Ask = Callable[[Query], Noised]  # all that the server's half sees of the sites


def exact_sum(query: Query, values: np.ndarray, units: Indices | None = None) -> np.ndarray:
    """`values` is [rows, columns]. `units` names each row's, unless each row is one."""
    weights = np.ones(len(values))
    if units is not None:
        _, places, rows = np.unique(units, return_inverse=True, return_counts=True)
        weights = 1 / rows[places]
    parts = []
    for place, column in enumerate(query.columns):
        is_known = ~np.isnan(cells := values[:, column].astype(float))
        parts.append(query.of_column(place, cells[is_known], weights[is_known]))
    return np.concatenate(parts, dtype=float)


def noise_deviation(query: Query, noise_multiplier: float, level: str) -> float:
    """At the local level a unit is replaced, and not just removed, which can move twice as far."""
    return noise_multiplier * query.sensitivity * (2 if level == "local" else 1)


def answer(
    query: Query,
    values: np.ndarray,
    persons: Indices | None,
    level: str,
    noise_multiplier: float,
    source: NoiseSource,
) -> Noised:
    """What one site sends. Charge it first: one step at `noise_multiplier` and a rate of 1.

    At the client level the server is trusted, and passes the sites' exact sums to `noised`.
    """
    units = persons if level == "sample" else np.zeros(len(values), np.int64)
    deviation = noise_deviation(query, noise_multiplier, level)
    return noised(exact_sum(query, values, units), deviation, source)


def noised(total: np.ndarray, deviation: float, source: NoiseSource) -> Noised:
    return Noised(source.noised(torch.from_numpy(total), deviation).numpy(), deviation)
