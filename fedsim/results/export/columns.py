"""A schema as ONNX nodes, which do to raw columns what `data.tables.features.encode` does."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from fedsim.data.tables.categories import MISSING, UNKNOWN, positions
from fedsim.data.tables.column_types import read_column
from fedsim.data.tables.schema import Feature
from fedsim.data.tables.settings import TableSettings
from fedsim.data.tables.table import Cells, Notes, Table, Text
from fedsim.data.tables.values import is_date, read_number

BATCH = "batch"
ML_OPSET = helper.make_opsetid("ai.onnx.ml", 3)


class Encoder:
    """`nodes` lead from `inputs`, one for each column, to the tensor called `output`."""

    def __init__(self, features: Sequence[Feature], settings: TableSettings, output: str) -> None:
        self.nodes: list[NodeProto] = []
        self._settings, self._output = settings, output
        self.inputs: list[ValueInfoProto] = [
            helper.make_tensor_value_info(
                f.name, TensorProto.STRING if f.categories else TensorProto.DOUBLE, [BATCH]
            )
            for f in features
        ]
        self._axis = self._constant([1], np.int64)
        parts = [
            self._node("Cast", part, to=TensorProto.FLOAT)
            for feature in features
            for part in (self._category if feature.categories else self._number)(feature)
        ]
        self.nodes.append(helper.make_node("Concat", parts, [output], axis=1))

    def _number(self, feature: Feature) -> Iterator[str]:
        cells = self._node("Unsqueeze", feature.name, self._axis)
        is_missing = self._node("IsNaN", cells)
        for code in missing_numbers(feature, self._settings):
            is_code = self._node("Equal", cells, self._constant(code))
            is_missing = self._node("Or", is_missing, is_code)
        shifted = self._node("Sub", cells, self._constant(feature.shift))
        scaled = self._node("Div", shifted, self._constant(feature.scale))
        scaled = self._node("Cast", scaled, to=TensorProto.FLOAT)
        yield self._node("Where", is_missing, self._constant(0, np.float32), scaled)
        if feature.flag_missing:
            yield is_missing

    def _category(self, feature: Feature) -> Iterator[str]:
        known = spellings(feature, self._settings)
        found = self._node(
            "LabelEncoder",
            feature.name,
            domain=ML_OPSET.domain,
            keys_strings=list(known),
            values_int64s=list(known.values()),
            default_int64=UNKNOWN,
        )
        wanted = [*range(len(feature.categories)), *[-1] * feature.flag_missing]
        column = self._node("Unsqueeze", found, self._axis)
        yield self._node("Equal", column, self._constant(wanted, np.int64))

    def _constant(self, value: Any, dtype: type = np.float64) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._output}/{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name


def spellings(feature: Feature, settings: TableSettings) -> dict[str, int]:
    """ONNX compares strings exactly, so the usual spellings are listed, as fedsim reads each."""
    words = [*feature.categories, *MISSING, *map(str, settings.missing or ())]
    words += [f"{word}.0" for word in words if word.removeprefix("-").isdecimal()]
    cases = (str, str.lower, str.upper, str.capitalize, str.title)
    words = list(dict.fromkeys(case(word) for word in words for case in cases))
    cells = Text.of(as_read(feature, np.array(words, dtype=object), settings))
    return dict(zip(words, positions(cells, feature.categories).tolist(), strict=True))


def missing_numbers(feature: Feature, settings: TableSettings) -> list[float]:
    """Those that `data.missing` lists. A date is in days from 1970."""
    codes = settings.missing or []
    numbers = [read_number(c, settings.decimal or ".") if isinstance(c, str) else c for c in codes]
    if feature.type == "date" and (dates := [c for c in codes if is_date(str(c))]):
        plain = TableSettings(day_first=settings.day_first)
        numbers += list(np.asarray(as_read(feature, np.array(dates, dtype=object), plain)))
    return sorted({float(number) for number in numbers if not np.isnan(number)})


def as_read(feature: Feature, values: np.ndarray, settings: TableSettings) -> Cells:
    """By the reader of files. Numbers are an array of floats, and texts one of objects."""
    cells = Text.of(values) if values.dtype == object else values
    table = Table(Path("data.missing"), {feature.name: cells}, np.arange(len(values)))
    kind = feature.type if values.dtype == object else "number"
    return read_column(table, feature.name, kind, settings, Notes())
