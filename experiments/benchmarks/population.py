"""A million clients: a round's cost should depend on the cohort, and not on the population."""

from .common import SMALL_CLIENTS, Options, fedsim_side, header, ms, row
from .turns import take_turns

ROUNDS = 4  # in a turn
ROWS = 75  # 60 to train on. With long-tailed sizes, rounds would differ in their work.
PRIVACY = {"level": "client", "noise_multiplier": 1.0, "delta": 1e-7}
SIZES = [(10_000, 1000), (1_000_000, 1000), (1_000_000, 10_000)]  # clients, and those in a round


def compare(options: Options) -> None:
    """The ending is a last round, scoring, the run folder and the report."""
    if not options.chosen(["linear"]):
        return
    header(
        ["privacy"],
        [
            *("clients", "a round", "ms a round", "over the row above", "peak, MB"),
            *("to the first round, s", "ending, s", "run folder, MB"),
        ],
    )
    turns = options.turns(ROUNDS)
    for level, privacy in {"none": {}, "client": {"privacy": PRIVACY}}.items():
        sides = {}
        for clients, cohort in SIZES:
            data = {"source": "synthetic", "clients": clients, "synthetic": {"rows": ROWS}}
            settings = {"data": data, "model.name": "linear", "server.clients_per_round": cohort}
            name = f"{cohort} of {clients}"
            sides[name] = fedsim_side(SMALL_CLIENTS, settings | privacy, turns, options.device)
        results = list(take_turns(sides, turns, finish=True).values())
        for sizes, result, above in zip(SIZES, results, [None, *results], strict=False):
            row(
                level,
                *(f"{size:,}" for size in sizes),
                ms(result.seconds),
                f"{result.seconds / above.seconds:.2f}" if above else "",
                f"{result.facts['peak']:,.0f}",
                f"{result.first_round:.1f}",
                f"{result.ending:.1f}",
                f"{result.facts['folder']:.1f}",
            )
