"""Client methods on many small clients: the time of one local training, over FedAvg's."""

from statistics import median

from .common import SMALL_CLIENTS, Options, Settings, header, length, ms, row, simulate
from .peers import ROUNDS

# The settings, and how many local trainings a client has in a round.
VARIANTS: dict[str, tuple[Settings, int]] = {
    "FedAvg": ({}, 1),
    "FedNova": ({"client.method": "FedNova"}, 1),
    "FedRep": ({"client.method": "FedRep"}, 2),
    "Ditto": ({"client.method": "Ditto"}, 2),
    "FedDyn": ({"client.method": "FedDyn"}, 1),
    "MOON": ({"client.method": "MOON"}, 1),
}


def compare(options: Options) -> None:
    header(["model", "FedAvg, ms"], list(VARIANTS)[1:])
    for model in options.chosen(ROUNDS):
        names = [n for n in VARIANTS if (model, n) != ("linear", "FedRep")]  # which has no body
        found: dict[str, list[float]] = {name: [] for name in names}
        for name in names * options.repeats:
            found[name].append(training_seconds(model, name, options))
        plain = median(found.pop("FedAvg"))
        ratios = (f"{median(found[n]) / plain:.2f}" if n in found else "" for n in [*VARIANTS][1:])
        row(f"`{model}`", ms(plain), *ratios)


def training_seconds(model: str, name: str, options: Options) -> float:
    """In the median round. Whole runs take turns, since a pause would bring on a checkpoint."""
    settings, trainings = VARIANTS[name]
    settings = settings | length([options.rounds or 8]) | {"model.name": model}
    seconds: list[float] = []
    simulate(
        SMALL_CLIENTS,
        settings | {"device": options.device},
        lambda facts: seconds.append(facts["seconds"]),
    )
    return median(seconds[1:-1]) / trainings
