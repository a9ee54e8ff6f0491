"""An experiment's top-level settings, and the tables under them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    Field,
    ValidationError,
    field_validator,
)

from fedsim.errors import InputError
from fedsim.experiment import reading
from fedsim.experiment.data import DataSettings
from fedsim.experiment.deploy import DeploySettings
from fedsim.experiment.model import ModelSettings
from fedsim.experiment.privacy import PrivacySettings
from fedsim.experiment.problems import explain
from fedsim.experiment.sections import OR_NONE, Count, Section
from fedsim.experiment.training import ClientSettings, FaultSettings, ServerSettings


class Experiment(Section):
    """An experiment's settings. Pass them as keywords, with dicts for tables, or `load` a file."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes the split, the initial weights, the cohorts and the batches."""
    rounds: Count = 10
    """How many rounds to run."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:1` or `mps`. `auto` takes CUDA if there is any, else the CPU."""
    engine: Literal["auto", "batched", "loop"] = "auto"
    """`auto` takes `batched` where it is valid and faster, and otherwise says why not."""
    chunk_megabytes: Count | None = None
    """The batched engine's working memory. 128 on a CPU, and a quarter of a CUDA device."""
    baseline: Annotated[Literal["pooled", "alone"] | None, OR_NONE] = None
    """No federation: `pooled` trains one model on all rows, and `alone` a model at each client."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    client: ClientSettings = ClientSettings()
    server: ServerSettings = ServerSettings()
    faults: Annotated[FaultSettings | None, OR_NONE] = None
    privacy: PrivacySettings | None = None
    deploy: DeploySettings | None = None
    compare: dict[str, dict[str, Any]] | None = None
    """For `fedsim compare`: under an arm's name, the keys that it overrides. A run ignores it."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(explain(error, type(self))) from None

    @classmethod
    def load(cls, path: Path | str, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read an experiment file. `overrides` maps dotted keys to values, as `--set` does."""
        settings = reading.read(Path(path))
        if isinstance(arms := settings.get("compare"), dict):
            folder = Path(path).absolute().parent
            settings["compare"] = {arm: reading.anchored("", arms[arm], folder) for arm in arms}
        try:
            return cls(**reading.overridden(settings, overrides or {}))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def updated(self, overrides: Mapping[str, Any]) -> Self:
        """A copy with other values for some dotted keys."""
        return type(self)(**reading.overridden(self.model_dump(exclude_unset=True), overrides))

    def to_toml(self) -> str:
        """All settings, defaults included."""
        return tomli_w.dumps(self.model_dump(exclude_none=True))

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", device):
            raise ValueError(f"{device!r} is not auto, cpu, cuda, cuda:N or mps")
        return device

    @field_validator("compare", mode="before")
    @classmethod
    def _check_compare(cls, arms: Any) -> Any:
        if arms is None or (type(arms) is dict and all(type(t) is dict for t in arms.values())):
            return arms
        raise ValueError("should hold only a table for each arm, such as [compare.plain]")
