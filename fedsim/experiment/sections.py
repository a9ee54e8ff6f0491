"""What the tables of an experiment are made of."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

Count = Annotated[int, Field(ge=1, lt=2**31)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

# TOML has no null, and a comparison needs an arm without. So these keys take the word for it.
OR_NONE = BeforeValidator(
    lambda value: None if isinstance(value, str) and value == "none" else value
)

# Stands in a saved experiment for a model, data or strategy that was passed as an object.
FROM_PYTHON = "<python>"


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )


class Named(Section):
    """A table that picks something by `name`, and may be written as that name alone."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})
