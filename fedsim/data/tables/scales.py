"""A table's columns whose scales are left open, and its rows once those are known."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedsim.data.examples import Resident
from fedsim.data.federation import Federation, Indices
from fedsim.data.tables.features import encode, encode_labels, moments
from fedsim.data.tables.schema import Column, Schema
from fedsim.data.tables.table import Cells

_FARTHEST = 1e30  # in scales from the shift, which float32 still holds


@dataclass(frozen=True)
class TableScales:
    """A `federation.OpenScales`."""

    schema: Schema
    is_supplied: bool  # else all of its scales were learnt, and all may be replaced
    column: Callable[[str], Cells]
    place: str

    @property
    def names(self) -> list[str]:
        return open_names(self.schema, self.is_supplied)

    @property
    def label(self) -> str:
        return self.schema.labels[0].name

    def values(self, rows: Indices) -> np.ndarray:
        return np.stack([np.asarray(self.column(name))[rows] for name in self.names], axis=1)

    def learnt(self, rows: Indices) -> dict[str, dict[str, float]]:
        columns = zip(self.names, self.values(rows).T, strict=True)
        known = {name: values[~np.isnan(values)] for name, values in columns}
        return {name: moments(values) for name, values in known.items() if len(values)}

    def applied(
        self, federation: Federation, scales: Mapping[str, Mapping[str, float]], read: Any
    ) -> Federation:
        schema = rescaled(self.schema, scales)
        features, labels, opened = schema.features, schema.labels, scales.keys() & self.names

        def bounded(name: str) -> Cells:
            """No value may raise, or a server could search for the largest by its scales."""
            if name not in opened:
                return self.column(name)
            shift, reach = scales[name]["shift"], _FARTHEST * scales[name]["scale"]
            return np.asarray(self.column(name)).clip(shift - reach, shift + reach)

        x = encode({each.name: bounded(each.name) for each in features}, features, self.place)
        examples = Resident(x, encode_labels(bounded, labels)).to(federation.train.device)
        return replace(
            federation.with_examples(examples),
            target=schema.target,
            schema=schema.to_dict(self.is_supplied) | {"read": read},
        )


def open_names(schema: Schema, is_supplied: bool) -> list[str]:
    return [
        column.name
        for column in (*schema.features, *schema.labels)
        if column.type != "category" and not (is_supplied and column.has_scale)
    ]


def rescaled(schema: Schema, scales: Mapping[str, Mapping[str, float]]) -> Schema:
    def scaled(column: Column) -> Any:
        return column.model_copy(update=scales.get(column.name, {}))

    return Schema.of([*map(scaled, schema.labels)], [*map(scaled, schema.features)], schema.columns)
