"""What `privacy.statistics_epsilon` releases for some data, and a table with its noised scales."""

import logging
import math
from dataclasses import replace
from functools import partial

import numpy as np

from fedsim.clients.methods.method import Method
from fedsim.clients.methods.personalization import LocalLayers
from fedsim.data.federation import ClientData, Federation
from fedsim.data.persons import UNKNOWN
from fedsim.errors import InputError, counted, listed
from fedsim.experiment import Experiment
from fedsim.privacy.mechanism import noise_source
from fedsim.privacy.planning import plan_type
from fedsim.privacy.statistics import moments, scores
from fedsim.privacy.statistics.budget import KEY, Scales, Statistics
from fedsim.privacy.statistics.queries import noise_deviation
from fedsim.privacy.statistics.sites import SimulatedSites

logger = logging.getLogger(__name__)

_HIDDEN = {"shift": 0.0, "scale": 1e30}  # which makes an input of 0 from any value


def with_statistics(
    experiment: Experiment, federation: Federation, method: Method | None, stored: Scales | None
) -> tuple[Federation, Statistics]:
    """`stored` are a resumed run's scales. New ones stay in memory until the ledger has them."""
    privacy, table = experiment.privacy, federation.open_scales
    federation, names = replace(federation, open_scales=None), table.names if table else []
    if not (privacy and privacy.statistics_epsilon):
        if privacy and names and experiment.data.schema and not experiment.data.learn_scales:
            logger.info(
                "The schema gives no scale for %s, so they are used as they are. %s would find "
                "their scales in private.",
                *(listed(names), KEY),
            )
        return federation, Statistics()

    split, why_not = _scored_split(experiment, federation, method)
    if not (names or split):
        raise InputError(
            f"{KEY}: there is nothing to release. No column of a table lacks a scale, and "
            f"{why_not}. Remove the key."
        )
    if not split:
        logger.log(
            logging.INFO if "test" in federation.public else logging.WARNING,
            "No private scores are released, as %s.",
            why_not,
        )
    releases = Statistics(names, split)
    if privacy.noise_multiplier != 0:
        releases.calibrate(privacy.statistics_epsilon, privacy.delta)
    if not (table and names):
        return replace(federation, schema=federation.schema_without_counts), releases

    if experiment.data.normalize:
        raise InputError(f"data.normalize: {KEY} scales the table already. Remove one of them.")
    train = federation.train
    if stored is None:
        refuse_too_few(experiment, federation, releases)
        releases.release_scales(
            simulated_sites(experiment, federation, train, table.values(train.rows[:]))
        )
    else:
        releases.scales = stored
    scales = {name: _scale(found) for name, found in releases.scales.items()}
    if table.label in names and not releases.scales[table.label]:
        scales[table.label] = {"shift": 0.0, "scale": 1.0}
    # In place of the usual record, whose counts are exact.
    counts = {name: found and round(found["count"]) for name, found in releases.scales.items()}
    return table.applied(federation, scales, {"noised_counts": counts}), releases


def _scale(found: dict[str, float] | None) -> dict[str, float]:
    if found is None:
        return _HIDDEN
    scale = found["deviation"] or 1.0
    digits = 6 - math.floor(math.log10(scale))
    return {"shift": round(found["mean"], digits), "scale": round(scale, digits)}


def _scored_split(
    experiment: Experiment, federation: Federation, method: Method | None
) -> tuple[str | None, str]:
    """Or why there is none. It may not matter whether any row happens to be held out."""
    assert experiment.privacy is not None
    if not scores.can_score(federation.target):
        return (
            None,
            f"the task is not one of up to {scores.MOST_OUTPUTS} classes or numbers",
        )
    if isinstance(method, LocalLayers):
        return None, "the server's model lacks the clients' local layers"
    if (
        federation.scored_clients
        and experiment.privacy.secure
        and experiment.privacy.level == "client"
    ):
        return (
            None,
            "only some clients are scored, and one's absence would change which",
        )
    why_not = "clients hold no rows out"
    for split in "test", "validation":
        if split not in federation.separate:
            if getattr(experiment.data, f"{split}_fraction"):
                return split, ""
        elif split in federation.public:
            why_not = f"epsilon covers the exact scores on the public {split} set already"
        elif split in federation.owned and _names_persons(experiment, federation, split):
            return split, ""
        else:
            why_not = f"the {split} set does not say which client and person each row belongs to"
    return None, why_not


def _names_persons(experiment: Experiment, federation: Federation, split: str) -> bool:
    data = getattr(federation, split)
    if federation.persons is None or not (data and plan_type(experiment).clips_examples):
        return True
    return UNKNOWN not in federation.persons[data.rows]


def units_and_noise(
    experiment: Experiment, federation: Federation, deviation: float
) -> tuple[int, float]:
    """The units that train, and the noise in a sum of answers that each have `deviation`. Both are
    public.
    """
    plan, train = plan_type(experiment), federation.train
    if not plan.clips_examples:
        units = train.num_clients
    else:
        units = int(replace(train, persons=federation.persons).units.sum())
    return units, deviation * math.sqrt(train.num_clients if plan.clients_add_noise else 1)


def refuse_too_few(experiment: Experiment, federation: Federation, releases: Statistics) -> None:
    assert experiment.privacy is not None
    first = moments.magnitudes(range(len(releases.columns)))
    deviation = noise_deviation(first, releases.noise_multiplier, experiment.privacy.level)
    units, noise = units_and_noise(experiment, federation, deviation)
    if units < (least := math.ceil((moments.SIGNIFICANT + 1) * noise)):
        raise InputError(
            f"{KEY}: at {experiment.privacy.statistics_epsilon:g}, the noise would hide the scales "
            f"of {counted(len(releases.columns), 'column')}. That takes {least:,} "
            f"{plan_type(experiment).unit}s or more, and there are {units:,}. Raise it, or give "
            "some columns a shift and a scale in the schema."
        )


def simulated_sites(
    experiment: Experiment, federation: Federation, data: ClientData | None, values: np.ndarray
) -> SimulatedSites:
    """`values` has a row for each that a client owns in `data`."""
    privacy = experiment.privacy
    assert privacy is not None
    source = partial(noise_source, privacy.secure, experiment.seed, "statistics")
    if data is None:
        nothing = np.zeros_like(federation.train.offsets)
        return SimulatedSites(values, nothing, None, privacy.level, source)
    persons = federation.persons
    persons = None if persons is None else persons[data.owned_rows]
    return SimulatedSites(values, data.offsets, persons, privacy.level, source)
