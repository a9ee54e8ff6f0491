"""The public cohorts. They can be drawn ahead, which is how noise is calibrated for them."""

import numpy as np

from fedsim.randomness import stream


def draw_cohort(seed: int, population: int, size: int, round: int) -> list[int]:
    picked = stream(seed, "cohort", round).choice(population, size, replace=False)
    return np.sort(picked).tolist()
