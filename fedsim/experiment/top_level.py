"""An experiment's top-level settings, and the tables under them.

The string under each field is its meaning in docs/reference.md, which `make docs` writes.
"""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from fedsim.experiment.data import DataSettings
from fedsim.experiment.deploy import DeploySettings
from fedsim.experiment.model import ModelSettings
from fedsim.experiment.privacy import PrivacySettings
from fedsim.experiment.sections import OR_NONE, Count, Section
from fedsim.experiment.training import ClientSettings, FaultSettings, ServerSettings


class TopLevelSettings(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes the split, the initial weights, the cohorts and the batches."""
    rounds: Count = 10
    """How many rounds to run."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:1` or `mps`. `auto` takes CUDA if there is any, else the CPU."""
    engine: Literal["auto", "batched", "loop"] = "auto"
    """`auto` takes `batched` where it is valid and faster, and otherwise says why not."""
    chunk_megabytes: Count | None = None
    """The batched engine's working memory in MiB. By default 128, or a quarter of a CUDA device."""
    kernels: Literal["repeatable", "fastest"] = "repeatable"
    """On CUDA, `fastest` allows TF32, and kernels whose rounding varies from run to run."""
    baseline: Annotated[Literal["pooled", "alone"] | None, OR_NONE] = None
    """No federation: `pooled` trains one model on all rows, and `alone` a model at each client."""
    data: DataSettings = DataSettings()
    """The rows, and how they are divided among clients."""
    model: ModelSettings = ModelSettings()
    """The model, its loss and its metric."""
    client: ClientSettings = ClientSettings()
    """What a client does in a round."""
    server: ServerSettings = ServerSettings()
    """Who takes part in a round, and how their updates are combined."""
    faults: Annotated[FaultSettings | None, OR_NONE] = None
    """Clients that drop out or attack, in a simulation."""
    privacy: PrivacySettings | None = None
    """Differential privacy. Without this table there is none."""
    deploy: DeploySettings | None = None
    """For `fedsim deploy`. A simulation ignores it."""
    compare: dict[str, dict[str, Any]] | None = None
    """For `fedsim compare`: under an arm's name, the keys that it overrides. A run ignores it."""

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
