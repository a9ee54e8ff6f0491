"""The scales that the agreed schema leaves open, which a run finds with noise and sends round."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NoReturn

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from fedsim.data.federation import Federation
from fedsim.data.tables.scales import TableScales, open_names, rescaled
from fedsim.data.tables.schema import Schema, read_schema
from fedsim.deploy.protocol import Refusal

Scales = dict[str, dict[str, float]]  # each column's shift and scale


class _Scale(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    shift: float
    scale: Annotated[float, Field(gt=0)]


def schema_in(folder: Path) -> Schema | None:
    return read_schema(path) if (path := folder / "schema.json").exists() else None


def scales_in(found: Schema, names: list[str]) -> Scales:
    columns = (*found.features, *found.labels)
    return {c.name: {"shift": c.shift, "scale": c.scale} for c in columns if c.name in names}


def with_scales(own: Federation, sent: object) -> Federation:
    """A party's rows, encoded anew. Each row's inputs follow from that row and `sent` alone."""
    if not sent:
        return own
    try:
        scales = TypeAdapter(dict[str, _Scale]).validate_python(sent)
    except ValidationError:
        raise Refusal("the scales that it was sent are not valid") from None
    table = own.open_scales
    if not (isinstance(table, TableScales) and scales.keys() <= set(table.names)):
        raise Refusal("it was sent scales that its schema does not leave open")
    given = {name: scale.model_dump() for name, scale in scales.items()}
    return table.applied(own, given, None)


@dataclass(frozen=True)
class AgreedScales:
    """A `federation.OpenScales` for the server, which has the schema and none of its rows."""

    schema: Schema

    @property
    def names(self) -> list[str]:
        return open_names(self.schema, is_supplied=True)

    @property
    def label(self) -> str:
        return self.schema.labels[0].name

    def values(self, rows: Any) -> NoReturn:
        raise RuntimeError("the rows are at the sites")

    learnt = values

    def applied(
        self, federation: Federation, scales: Mapping[str, Mapping[str, float]], read: Any
    ) -> Federation:
        schema = rescaled(self.schema, scales)
        return replace(federation, target=schema.target, schema=schema.to_dict() | {"read": read})
