"""Resident memory over 500 rounds of many small clients, which should stay level."""

import statistics

from .common import SMALL_CLIENTS, Options, fedsim_side, header, row
from .turns import take_turns

READINGS, ROUNDS_BETWEEN = 50, 10


def follow(options: Options) -> None:
    header(
        ["model"], ["rounds", "first fifth, MB", "last fifth, MB", "ratio", "peak, MB", "accuracy"]
    )
    turns = [options.rounds or ROUNDS_BETWEEN] * READINGS
    for model in options.chosen(["mlp"]):
        side = fedsim_side(SMALL_CLIENTS, {"model.name": model}, turns, options.device)
        (result,) = take_turns({"fedsim": side}, turns, finish=True).values()
        resident, fifth = [turn["resident"] for turn in result.turns], READINGS // 5
        first, last = statistics.mean(resident[:fifth]), statistics.mean(resident[-fifth:])
        row(
            f"`{model}`",
            f"{sum(turns):,}",
            f"{first:,.0f}",
            f"{last:,.0f}",
            f"{last / first:.2f}",
            f"{result.facts['peak']:,.0f}",
            f"{result.facts['accuracy']:.1%}",
        )
