"""`fedsim.Experiment`: the whole schema, with the ways to load, change and save it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import ValidationError

from fedsim.errors import InputError
from fedsim.experiment.problems import explain
from fedsim.experiment.reading import overridden, read
from fedsim.experiment.top_level import TopLevelSettings


class Experiment(TopLevelSettings):
    """An experiment's settings. Pass them as keywords, with dicts for tables, or `load` a file."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(explain(error, type(self))) from None

    @classmethod
    def load(cls, path: Path | str, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read an experiment file. `overrides` maps dotted keys to values, as `--set` does."""
        settings = read(Path(path))
        try:
            return cls(**overridden(settings, overrides or {}))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def updated(self, overrides: Mapping[str, Any]) -> Self:
        """A copy with other values for some dotted keys."""
        return type(self)(**overridden(self.model_dump(exclude_unset=True), overrides))

    def to_toml(self) -> str:
        """The text of an experiment file with these settings."""
        return tomli_w.dumps(self.model_dump(exclude_none=True))
