"""Every key of an experiment, table by table. `TopLevelSettings`, at the end, holds them all.

The string under each field is its meaning in docs/reference.md, which `make docs` writes.
"""

import logging
import math
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from fedsim import limits
from fedsim.data.tables.settings import TableSettings
from fedsim.experiment.sections import (
    FROM_PYTHON,
    OR_NONE,
    Count,
    Fraction,
    Named,
    NonNegative,
    Positive,
    Section,
)
from fedsim.user_code import split_reference

if TYPE_CHECKING:
    from fedsim.learning.optimizers import OptimizerConfig

logger = logging.getLogger(__name__)

PARTITIONS = ("iid", "dirichlet", "shards", "quantity", "natural")
OPTIMIZERS = ("sgd", "adam", "lamb")

Seed = Annotated[int, Field(ge=0, lt=2**63)]
PixelValue = Annotated[int, Field(ge=0, lt=2**16)]


def _check_partition(name: str) -> str:
    if name not in PARTITIONS and not split_reference(name):
        known = ", ".join(map(repr, PARTITIONS))
        raise ValueError(f'should be {known} or "file.py:function", not {name!r}')
    return name


def _check_optimizer(name: str) -> str:
    if (
        name in (*OPTIMIZERS, FROM_PYTHON)
        or name.startswith("torch.optim.")
        or split_reference(name)
    ):
        return name
    raise ValueError(
        f"should be 'sgd', 'adam', 'lamb', one of torch's such as 'torch.optim.AdamW', or "
        f'"file.py:factory", not {name!r}'
    )


class SyntheticSettings(Section):
    alpha: Annotated[float, Field(ge=0, le=1000)] = 1.0
    """The standard deviation, over clients, of the mean weight of their labelling rules. As in the
    original generator, it has no effect on the labels."""
    beta: Annotated[float, Field(ge=0, le=1000)] = 1.0
    """The standard deviation, over clients, of the mean of their inputs."""
    rows: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """How many rows each client has. By default, a long-tailed number from 50 up."""


class DataSettings(Section, TableSettings):
    source: str | None = None
    """A built-in name, or your own file, folder or glob. Required, unless Python passes data."""
    folder: str | None = None
    """Where a built-in source's files are. With it, nothing is downloaded."""
    synthetic: SyntheticSettings | None = None
    """The settings of the source `synthetic`."""
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Images from a folder are resized and cropped to a square of this many pixels a side."""
    mask_values: Annotated[list[PixelValue], Field(min_length=2)] | None = None
    """The pixel value of each class in a folder of masks. By default, class 0 is 0, and so on."""
    ignore_values: list[PixelValue] | None = None
    """The pixel values of masks that are not trained on or scored. By default, 255."""
    num_classes: Annotated[int, Field(ge=2, le=1_000_000)] | None = None
    """The number of classes or tokens, if labels are numbers. By default, the largest label plus
    one."""
    classes: Annotated[list[str], Field(min_length=2)] | None = None
    """The class names in order, for images or arrays whose labels are names. By default, those in
    the training data."""
    task: Literal["multi-label", "segmentation", "tokens", "regression"] | None = None
    """What labels of only 0 and 1 mean, where a row has several. By default, their shape tells."""
    normalize: bool = False
    """Standardise each channel with the mean and standard deviation of the training rows."""
    augment: list[Literal["crop", "flip"]] | None = None
    """Shift and mirror the training images at random, anew for each step."""
    clients: Count | None = None
    """How many clients share the training rows. 10, unless the source has clients of its own."""
    partition: Annotated[str, AfterValidator(_check_partition)] | None = None
    """How the rows are divided. `natural` if the source has clients of its own, else `iid`."""
    alpha: Positive = 0.5
    """The Dirichlet concentration for `dirichlet` and `quantity`. The smaller it is, the more the
    clients differ."""
    shards_per_client: Count = 2
    """For `shards`: the rows are sorted by label and cut into shards, and each client gets this
    many."""
    min_examples: Count | None = None
    """The fewest training rows that a client may have. A client with fewer is given rows from
    larger clients."""
    seed: Seed | None = None
    """A separate seed for generating the data, partitioning it and holding out rows. By default,
    the experiment's `seed`."""
    test_fraction: Fraction = 0.2
    """The chance that a row is held out for testing, if the source has no test set."""
    validation_fraction: Fraction = 0.0
    """The chance that a row that is not a test row is held out for validation."""


class ModelSettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str = "mlp"
    """A built-in model, or your function that builds one. Keys not listed here are passed to it."""
    loss: str | None = None
    """Your function that returns a loss for each example. By default, the usual loss for the
    task."""
    metric: str | None = None
    """Your function that returns a value for each example. The mean is reported as
    `test_metric`."""


class OptimizerSettings(Named):
    model_config = ConfigDict(extra="allow")

    name: Annotated[Literal["sgd", "adam", "lamb"] | str, AfterValidator(_check_optimizer)] = "sgd"
    """One of fedsim's optimisers, one of torch's such as `torch.optim.AdamW`, or your own. Other
    keys are its options. `adam` and `lamb` clip gradients to norm 1 by default."""
    lr: Positive | None = None
    """The learning rate. For SGD it defaults to 0.05 at the clients and 1 at the server. Other
    optimisers keep their own default."""

    @model_validator(mode="before")
    @classmethod
    def _from_config(cls, value: Any) -> Any:
        if isinstance(value, dict | str):
            return value
        from fedsim.learning.optimizers import OptimizerConfig  # imports torch

        return options_of(value) if isinstance(value, OptimizerConfig) else value

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.options and self.name in OPTIMIZERS:
            self.config(sgd_lr=1.0)
        is_own = self.name not in OPTIMIZERS and not self.name.startswith("torch.optim.")
        for key, value in {"lr": self.lr, **({} if is_own else self.options)}.items():
            if key != "max_norm_clip":  # where a huge number turns clipping off
                limits.check_factor(key, value)
        return self

    def config(self, sgd_lr: float) -> "OptimizerConfig":
        from fedsim.learning.optimizers import CONFIGS, from_options  # imports torch

        lr = self.lr or (sgd_lr if self.name == "sgd" else CONFIGS[self.name].lr)
        return from_options(self.name, {"lr": lr, **self.options})


def options_of(config: "OptimizerConfig") -> dict[str, Any]:
    groups = [{**group, "params": list(group["params"])} for group in config.params]
    return {"name": config.name, **config.defaults, **({"params": groups} if groups else {})}


class ScheduleSettings(Named):
    name: Literal["constant", "linear", "cosine", "exponential", "steps"] = "constant"
    """How the rate falls after the warm-up."""
    warmup: Annotated[int, Field(ge=0)] = 0
    """Rounds in which the rate first rises, in equal steps."""
    rounds: Count | None = None
    """For `linear` and `cosine`, the last round of the fall. By default, the experiment's last."""
    final: Fraction | None = None
    """For `linear` and `cosine`, the share of the rate left after the fall. By default, 0."""
    factor: Annotated[float, Field(gt=0, le=1)] | None = None
    """Multiplies the rate after every round for `exponential`, and after some for `steps`."""
    after: Annotated[list[Count], Field(min_length=1)] | None = None
    """For `steps`, the rounds after which the rate falls."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        needed = {"exponential": ["factor"], "steps": ["factor", "after"]}.get(self.name, [])
        allowed = ["rounds", "final"] if self.name in ("linear", "cosine") else needed
        for key in ("rounds", "final", "factor", "after"):
            if getattr(self, key) is None and key in needed:
                raise ValueError(f"{self.name} needs {key}")
            if getattr(self, key) is not None and key not in allowed:
                raise ValueError(f"{self.name} takes no {key}. Remove it")
        return self

    def ending_at(self, rounds: int) -> Self:
        falls = self.name in ("linear", "cosine")
        if falls and (self.rounds or rounds) < rounds and not self.final:
            logger.warning("A schedule's rate is 0 after round %d. Raise its rounds.", self.rounds)
        return self.model_copy(update={"rounds": self.rounds or rounds}) if falls else self

    def factor_in(self, round: int) -> float:
        """What multiplies the rate in that round, counted from 1."""
        done = round - 1 - self.warmup
        if done < 0:
            return round / (self.warmup + 1)
        if self.factor is not None:
            return self.factor ** (sum(round > r for r in self.after) if self.after else done)
        if self.rounds is None:
            return 1.0
        progress, final = min(1, done / max(1, self.rounds - self.warmup)), self.final or 0
        left = 1 - progress if self.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
        return final + (1 - final) * left


class MethodSettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str
    """The client method. Other keys are its options."""


class CallbackSettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str
    """The callback. Other keys are its options."""


class CompressionSettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str
    """The compressor. Other keys are its options."""


class ClientSettings(Section):
    epochs: Annotated[int, Field(ge=1, le=limits.EPOCHS)] | None = None
    """Passes over the client's rows in a round. 1 unless `steps` is given."""
    steps: Annotated[int, Field(ge=1, le=limits.STEPS)] | None = None
    """Batches in a round, instead of `epochs`."""
    batch_size: Count = 32
    """Examples in a step. Under sample-level privacy, the expected number."""
    sample_weights: Annotated[Any, OR_NONE, WithJsonSchema({"type": ["string", "array"]})] = None
    """`balanced`, a list with a weight for each class, or a `.npy` file with one for each row."""
    optimizer: OptimizerSettings = OptimizerSettings()
    """The clients' optimiser. It is created anew in every round."""
    schedule: Annotated[ScheduleSettings | None, OR_NONE] = None
    """How the clients' learning rate changes over the rounds."""
    method: Annotated[MethodSettings | None, OR_NONE] = None
    """Changes what a client does in a round, to correct for drift or to keep a personal model."""
    callbacks: Annotated[list[CallbackSettings] | None, OR_NONE] = None
    """Called as a client trains. Each client gets its own copy of each."""
    compression: Annotated[CompressionSettings | None, OR_NONE] = None
    """A smaller form in which clients send their updates."""
    on_error: Literal["skip", "stop"] = "skip"
    """What happens if a client raises an exception: `skip` leaves it out of the round, and `stop`
    ends the run."""

    @field_validator("sample_weights")
    @classmethod
    def _check_weights(cls, value: Any) -> Any:
        is_list = type(value) is list and any(value)
        if is_list and all(type(w) in (int, float) and 0 <= w < math.inf for w in value):
            return value
        if value in (None, "balanced") or (isinstance(value, str) and value.endswith(".npy")):
            return value
        raise ValueError(
            f'should be "balanced", a list of weights from 0 up, or a .npy file, not {value!r}'
        )

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        return self


class StrategySettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str = "FedAvg"
    """The Flower strategy. Other keys are its options."""


class SamplerSettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str
    """The sampler. Other keys are its options."""


class ServerSettings(Section):
    strategy: StrategySettings = StrategySettings()
    """How the clients' replies become the next model."""
    optimizer: Annotated[OptimizerSettings | None, OR_NONE] = None
    """An optimiser that treats the negated mean update as a gradient. The strategy must stay
    FedAvg."""
    schedule: Annotated[ScheduleSettings | None, OR_NONE] = None
    """How the rate of `server.optimizer` changes over the rounds."""
    clients_per_round: Count | None = None
    """How many clients train in each round, by default all. Under client-level privacy, the
    expected number."""
    sampler: Annotated[SamplerSettings | None, OR_NONE] = None
    """How each round's clients are picked. By default uniformly, or by Poisson sampling under
    client-level privacy."""
    buffer: Count | None = None
    """FedBuff: step after this many updates, while `clients_per_round` clients train at once."""
    secure_aggregation: bool = False
    """The server sees only the sum of the updates. Every site is then in every round."""
    evaluate_every: Count = 10
    """The model is scored on the test data once in this many rounds, and after the last round."""
    callbacks: Annotated[list[CallbackSettings] | None, OR_NONE] = None
    """Called at the start and end of the run, and of each round."""

    @model_validator(mode="after")
    def _check_optimizer(self) -> Self:
        if self.optimizer and (self.strategy.name != "FedAvg" or self.strategy.options):
            raise ValueError(f"optimizer takes the place of {self.strategy.name}. Remove one")
        if self.schedule and not self.optimizer:
            raise ValueError('schedule needs an optimizer. For FedAvg, add optimizer = "sgd"')
        return self

    @property
    def picks_uniformly(self) -> bool:
        return self.sampler is None or self.sampler.name == "uniform"

    @model_validator(mode="after")
    def _check_buffer(self) -> Self:
        if self.buffer and not self.picks_uniformly:
            raise ValueError("a buffer starts idle clients at random. Remove it, or sampler")
        return self


class FaultSettings(Section):
    dropout: Fraction = 0.0
    """The chance that a picked client misses its round."""
    hostile: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of clients that attack. They are the same ones throughout."""
    attack: Literal["scale", "flip"] = "scale"
    """What hostile clients do. With `scale` they multiply their update, and with `flip` they train
    on the label `classes - 1 - k` in place of k."""
    scale: float = -10.0
    """What the attack `scale` multiplies an update by."""
    slowness: Annotated[float, Field(ge=0, le=10)] | None = None
    """How much the clients' speeds differ: the standard deviation of the logarithm of their
    training times. Setting it starts a simulated clock."""
    deadline: Positive | None = None
    """In simulated seconds. The update of a client that takes longer is lost."""

    @model_validator(mode="after")
    def _check_attack(self) -> Self:
        if self.attack == "flip" and self.scale != FaultSettings.model_fields["scale"].default:
            raise ValueError('scale needs attack = "scale". Remove one of them')
        is_tuned = self.attack == "flip" or "scale" in self.model_fields_set
        if is_tuned and "hostile" not in self.model_fields_set:
            raise ValueError("an attack needs hostile, the share of clients that make it")
        return self


class Calibration(Section):
    rounds: Annotated[int, Field(ge=1, le=limits.PRIVATE_ROUNDS)]
    """The rounds for which the noise was calibrated."""
    epsilon: Positive
    """The budget for which it was calibrated."""


class PrivacySettings(Section):
    level: Literal["sample", "client", "local"]
    """What is protected. `sample` protects each example. `client` protects each client's whole
    data, but trusts the server. `local` protects that data from the server too."""
    epsilon: Positive | None = None
    """The privacy budget, to which the noise is calibrated. If you also give `noise_multiplier`,
    training stops when the budget is spent."""
    statistics_epsilon: Annotated[Positive | None, OR_NONE] = None
    """The part of the budget for a table's scales, and for scores on clients' held-out rows."""
    noise_multiplier: NonNegative | None = None
    """The standard deviation of the noise, divided by the sensitivity. 0 means clipping without
    noise, which protects nothing."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """The guarantee's delta. Keep it below one over the number of examples, or of clients."""
    clip: Positive | Literal["adaptive"] = 1.0
    """The norm to which each example's gradient, or each client's update, is clipped. `adaptive`
    follows the median norm, and is only for the client level."""
    microbatch_size: Count = 1
    """At the sample level, how many examples are clipped together, on average."""
    count_noise: Positive | None = None
    """For adaptive clipping: the standard deviation of the noise on the count of clipped clients.
    By default, a twentieth of `clients_per_round`."""
    noise: Literal["independent", "correlated", "shared"] = "independent"
    """At the client level, `correlated` noise partly cancels over rounds, and needs no sampling.
    At the sample level, under secure aggregation, each site adds a part of `shared` noise."""
    honest_sites: Count | None = None
    """For shared noise: how many sites are trusted to add their part. By default, all."""
    min_separation: Count | None = None
    """Replaces Poisson sampling of clients: a client trains at most once in this many rounds."""
    max_participations: Count | None = None
    """The most rounds in which one client trains, when clients are not Poisson sampled. By default,
    as many as `min_separation` allows."""
    secure: bool = False
    """Use cryptographic randomness in place of the seed, for noise, batches and secretly sampled
    clients. A model that you release needs this."""
    calibrated_for: Calibration | None = None
    """fedsim fills this in when a resumed run raises `rounds` or `epsilon`, so that the noise stays
    the same."""

    @property
    def keeps_separation(self) -> bool:
        return bool(self.noise == "correlated" or self.min_separation or self.max_participations)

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
        if self.epsilon and (self.statistics_epsilon or 0) > 0.9 * self.epsilon:
            raise ValueError(
                f"statistics_epsilon is a part of epsilon, and must leave some for training. Lower "
                f"it to {0.9 * self.epsilon:.3g} or less, or raise epsilon"
            )
        if self.clip == "adaptive" and self.level != "client":
            raise ValueError('an adaptive clip needs level = "client". Give clip a number')
        if self.keeps_separation and (self.level != "client" or self.clip == "adaptive"):
            raise ValueError(
                'correlated noise, min_separation and max_participations need level = "client" '
                "and a fixed clip"
            )
        if self.noise == "shared" and self.level != "sample":
            raise ValueError('shared noise needs level = "sample"')
        if self.honest_sites and self.noise != "shared":
            raise ValueError('honest_sites needs noise = "shared"')
        if self.count_noise is not None and self.clip != "adaptive":
            raise ValueError('count_noise needs clip = "adaptive"')
        if self.microbatch_size != 1 and self.level != "sample":
            raise ValueError('microbatch_size needs level = "sample". Remove it')
        return self


class DeploySettings(Section):
    round_seconds: Annotated[float, Field(gt=0, le=1e7)] = 600.0
    """How long a round waits for replies, and how long a run waits for its sites to join."""
    min_replies: Count = 1
    """With fewer valid replies than this, a round leaves the model unchanged."""
    max_examples: Count = 100_000_000
    """The most training examples that a site may claim to have. This limits its weight in the
    average."""


class TopLevelSettings(Section):
    seed: Seed = 0
    """Fixes the split of the data, the initial weights, the clients picked and the batches."""
    rounds: Count = 10
    """How many rounds to run."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:1` or `mps`. `auto` takes CUDA if there is any, else the CPU."""
    engine: Literal["auto", "batched", "loop"] = "auto"
    """How simulated clients are trained: many at once (`batched`), or one after another (`loop`).
    `auto` uses `batched` if it is correct and faster, and otherwise says why not."""
    chunk_megabytes: Count | None = None
    """The batched engine's working memory in MiB. By default 128, or a quarter of a CUDA device."""
    kernels: Literal["repeatable", "fastest"] = "repeatable"
    """On CUDA, `fastest` allows TF32, and kernels whose rounding varies from run to run."""
    save_frozen: bool | None = None
    """Whether the saved model includes its frozen parameters. By default it does, unless it is a
    Hugging Face model."""
    baseline: Annotated[Literal["pooled", "alone"] | None, OR_NONE] = None
    """Train without federation: `pooled` trains one model on all the rows, and `alone` trains a
    separate model at each client."""
    data: DataSettings = DataSettings()
    """The rows, and how they are divided among clients."""
    model: ModelSettings = ModelSettings()
    """The model, its loss and its metric."""
    client: ClientSettings = ClientSettings()
    """What a client does in a round."""
    server: ServerSettings = ServerSettings()
    """Who takes part in a round, and how their updates are combined."""
    faults: Annotated[FaultSettings | None, OR_NONE] = None
    """Clients that drop out, attack or are slow, in a simulation."""
    privacy: Annotated[PrivacySettings | None, OR_NONE] = None
    """Differential privacy. Without this table there is none."""
    deploy: DeploySettings | None = None
    """For `fedsim deploy`. A simulation ignores it."""
    arms: dict[str, dict[str, Any]] | None = None
    """For `fedsim compare`: named variants of the experiment, each with the keys that it overrides.
    `fedsim run` ignores this table."""
    compare: dict[str, dict[str, Any]] | None = None
    """For `fedsim compare`: different settings for some of the arms, such as the private ones.
    `fedsim run` ignores this table."""

    @field_validator("privacy")
    @classmethod
    def _check_rounds(cls, privacy: Any, info: ValidationInfo) -> Any:
        if privacy and (rounds := info.data.get("rounds", 0)) > limits.PRIVATE_ROUNDS:
            raise ValueError(
                f"it allows at most {limits.PRIVATE_ROUNDS:,} rounds, not {rounds:,}. Lower rounds"
            )
        return privacy

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", device):
            raise ValueError(f"{device!r} is not auto, cpu, cuda, cuda:N or mps")
        return device

    @field_validator("arms", "compare", mode="before")
    @classmethod
    def _check_arms(cls, arms: Any, info: ValidationInfo) -> Any:
        if arms is None or (type(arms) is dict and all(type(t) is dict for t in arms.values())):
            return arms
        raise ValueError(
            f"should hold only a table for each arm, such as [{info.field_name}.plain]"
        )
