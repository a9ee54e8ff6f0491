"""No cliff: on other workloads, `auto` should keep up with the better engine."""

from .common import SMALL_CLIENTS, Options, Settings, fedsim_side, header, ms, own_model, row
from .turns import take_turns

ENGINES = ("loop", "batched", "auto")
OWN_MODELS = {
    "transformer": own_model("Transformer"),
    "lstm": own_model("LSTM"),
    "frozen": own_model("FrozenBackbone"),
}
COHORT = "server.clients_per_round"
TEN_LARGE: Settings = {"data.clients": 10, COHORT: 10, "client.batch_size": 64}
# Each changes "many small clients". Heavy ones have smaller cohorts, to keep a round near a second.
WORKLOADS: list[tuple[str, str, Settings]] = [
    ("ten large clients, batch 64", "mlp", TEN_LARGE),
    ("five local epochs, 30 a round", "mlp", {"client.epochs": 5, COHORT: 30}),
    ("Adam on clients", "mlp", {"client.optimizer": {"name": "adam", "lr": 0.001}}),
    ("the median of 1,000 a round", "linear", {"server.strategy": "FedMedian", COHORT: 1000}),
    ("8 a round", "resnet20", {COHORT: 8}),
    ("30 a round", "transformer", {COHORT: 30}),
    ("30 a round", "lstm", {COHORT: 30}),
    ("30 a round", "frozen", {COHORT: 30}),
]
MODELS = {model for _, model, _ in WORKLOADS}


def compare(options: Options) -> None:
    header(
        ["model", "workload", "`auto` chose"],
        [*(f"{name}, ms" for name in ENGINES), "`auto` over the better", "loss: loop, batched"],
    )
    turns = options.turns(1)
    for label, model, changes in WORKLOADS:
        if model not in options.models:
            continue
        settings = changes | {"model.name": OWN_MODELS.get(model, model)}
        sides = {
            name: fedsim_side(SMALL_CLIENTS, settings | {"engine": name}, turns, options.device)
            for name in ENGINES
        }
        loop, batched, auto = take_turns(sides, turns).values()
        row(
            f"`{model}`",
            label,
            auto.facts["engine"],
            *(ms(result.seconds) for result in (loop, batched, auto)),
            f"{auto.seconds / min(loop.seconds, batched.seconds):.2f}",
            f"{loop.facts['train_loss']:.4f}, {batched.facts['train_loss']:.4f}",
        )
