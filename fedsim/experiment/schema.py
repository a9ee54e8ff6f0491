"""Every setting of an experiment, with its type, default and meaning."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from fedsim.errors import InputError
from fedsim.experiment import reading
from fedsim.experiment.problems import explain

Count = Annotated[int, Field(ge=1, lt=2**31)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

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


class DataSettings(Section):
    source: str | None = None
    """`digits`, `fashion-mnist`, `mnist`, or a folder of IDX files."""
    folder: str | None = None
    """Where a built-in source's files are. With it, nothing is downloaded."""
    normalize: bool = False
    """Standardise each channel by the training rows' mean and deviation."""
    clients: Count = 10
    """How many clients share the training rows."""
    partition: Literal["iid", "dirichlet", "shards", "quantity"] = "iid"
    """How the rows are divided among them."""
    alpha: Positive = 0.5
    """The concentration for `dirichlet` and `quantity`. Smaller is more skewed."""
    shards_per_client: Count = 2
    """For `shards`."""
    test_fraction: Fraction = 0.2
    """The share of each client's rows held out for testing, if the source has no test set."""
    validation_fraction: Fraction = 0.0
    """The share of each client's training rows held out for tuning."""


class ModelSettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str = "mlp"
    """`linear`, `mlp`, `lenet`, `tanh-cnn`, or `file.py:function`. Other keys go to its factory."""


class OptimizerSettings(Named):
    name: Literal["sgd"] = "sgd"
    """`torch.optim.SGD`. Its momentum starts afresh in every round."""
    lr: Positive = 0.05
    """The learning rate."""
    momentum: Fraction = 0.0
    """As in torch."""
    dampening: Fraction = 0.0
    """As in torch."""
    nesterov: bool = False
    """As in torch."""
    weight_decay: NonNegative = 0.0
    """As in torch."""

    @model_validator(mode="after")
    def _check_nesterov(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")
        return self


class ClientSettings(Section):
    epochs: Count | None = None
    """Passes over the client's rows in a round. 1 unless `steps` is given."""
    steps: Count | None = None
    """Batches in a round, instead of `epochs`."""
    batch_size: Count = 32
    """An epoch's last batch may be smaller."""
    optimizer: OptimizerSettings = OptimizerSettings()

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        return self


class StrategySettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str = "FedAvg"
    """A Flower strategy, or `file.py:function`. Other keys are its options."""


class ServerSettings(Section):
    strategy: StrategySettings = StrategySettings()
    clients_per_round: Count | None = None
    """The size of a round's cohort. All clients by default."""
    evaluate_every: Count = 10
    """Rounds between scores on the test data. The last round is always scored."""


class Calibration(Section):
    rounds: Count
    epsilon: Positive


class PrivacySettings(Section):
    level: Literal["sample", "client", "local"]
    """What is protected, and from whom."""
    epsilon: Positive | None = None
    """The budget. The noise is calibrated to it, unless `noise_multiplier` is given too."""
    noise_multiplier: NonNegative | None = None
    """The noise's deviation over the sensitivity. 0 clips alone, and protects nothing."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """Keep it below one over the number of examples, or of clients."""
    clip: float | str = 1.0
    """The largest norm of a gradient or an update. At the client level it may be `adaptive`."""
    microbatch_size: Count = 1
    """At the sample level, how many examples are clipped together, on average."""
    count_noise: Positive | None = None
    """The noise on an adaptive clip's count. A twentieth of the expected cohort by default."""
    secure: bool = False
    """Draw noise, batches and secret cohorts that no seed reproduces."""
    calibrated_for: Calibration | None = None
    """Filled in when a resumed run raises `rounds` or `epsilon`, since its noise stays the same."""

    @field_validator("clip", mode="before")
    @classmethod
    def _check_clip(cls, clip: Any) -> Any:
        if clip != "adaptive" and not (type(clip) in (int, float) and 0 < clip < math.inf):
            raise ValueError(f'should be a number above 0 or "adaptive", not {clip!r}')
        return clip

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.epsilon is None and self.noise_multiplier is None:
            raise ValueError("give epsilon or noise_multiplier")
        if self.epsilon is not None and self.noise_multiplier == 0:
            raise ValueError("no epsilon holds without noise. Remove it, or noise_multiplier")
        if self.clip == "adaptive" and self.level != "client":
            raise ValueError('an adaptive clip needs level = "client". Give clip a number')
        if self.count_noise is not None and self.clip != "adaptive":
            raise ValueError('count_noise needs clip = "adaptive"')
        if self.microbatch_size != 1 and self.level != "sample":
            raise ValueError('microbatch_size needs level = "sample". Remove it')
        return self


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
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    client: ClientSettings = ClientSettings()
    server: ServerSettings = ServerSettings()
    privacy: PrivacySettings | None = None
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
