"""Auditing the private scales and scores: each query's sensitivity and noise are measured.

The queries are too short to hold thousands of canaries, but cheap enough to be asked again.
"""

import math
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from fedsim.data.rules import DataRules
from fedsim.preparation.data import load_federation
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import Setup
from fedsim.preparation.statistics import simulated_sites
from fedsim.privacy.accounting.subsampled_gaussian import gaussian_epsilon
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.statistics.queries import Noised, Query
from fedsim.privacy.statistics.sites import SimulatedSites
from fedsim.simulation.private_scores import measured_sites, released_scores

_DRAWS = 2000  # of noise, for each query
_CELLS = 1e30, -1e30, 0.0, 1.0  # a canary has one of these in every column
_ROWS = 3  # of a canary that is a person or a client
_LARGEST_MU = 16.0


@dataclass(frozen=True)
class _Asked:
    sites: SimulatedSites
    query: Query
    noise_multiplier: float
    step: int


@dataclass(frozen=True)
class _Recording:
    sites: SimulatedSites
    asked: list[_Asked] = field(default_factory=list)

    def ask(self, query: Query, noise_multiplier: float, step: int) -> Noised:
        self.asked.append(_Asked(self.sites, query, noise_multiplier, step))
        return self.sites.ask(query, noise_multiplier, step)


def audit_statistics(own: Setup) -> tuple[float, float] | tuple[None, None]:
    """The epsilon that the accountant charges for them alone, and a lower limit on the true one."""
    plan = own.privacy
    if not (isinstance(plan, Mechanism) and plan.planned_statistics and plan.has_noise):
        return None, None
    asked = _asked(own, plan)
    mu = _LARGEST_MU  # if two queries have one step, and so one seed for their noise
    if len({each.step for each in asked}) == len(asked):
        ratios = (_sensitivity(each, plan) / _noise(each, plan) for each in asked)
        margin = 1 - 5 / math.sqrt(2 * _DRAWS)  # five standard errors of a deviation
        mu = min(mu, margin * math.hypot(*ratios))
    return float(plan.accounts.each(0).max()), gaussian_epsilon(mu, plan.terms.delta)


def _asked(own: Setup, plan: Mechanism) -> list[_Asked]:
    """The queries of the experiment's own releases. The scores are of the untrained model."""
    experiment, asked = own.experiment, list[_Asked]()
    if plan.releases.columns:
        objects, device = Objects(data_rules=DataRules.PRIVATE), own.federation.train.device
        loaded, _ = load_federation(experiment.data, objects, experiment.seed, device)
        assert loaded.open_scales is not None
        values = loaded.open_scales.values(loaded.train.rows[:])
        sites = simulated_sites(experiment, loaded, loaded.train, values)
        plan.releases.release_scales(_Recording(sites, asked))
    if plan.releases.split:
        recording = _Recording(measured_sites(own, plan, 0), asked)
        released_scores(own, plan, recording, plan.ledger.statistics_steps)
    return asked


def _sensitivity(asked: _Asked, plan: Mechanism) -> float:
    """How far one canary moves the exact answer, beside the largest client's own rows."""
    sites = asked.sites
    largest = int(np.diff(sites.offsets).argmax())
    real = slice(*sites.offsets[largest : largest + 2])

    def exact(cell: float, rows: int) -> np.ndarray:
        values = np.pad(sites.values[real], ((rows, 0), (0, 0)), constant_values=cell)
        offsets = [0, len(values)] if plan.clips_examples else [0, rows, len(values)]
        persons = None if sites.persons is None else np.pad(sites.persons[real], (rows, 0))
        neighbour = replace(sites, values=values, offsets=np.array(offsets), persons=persons)
        return neighbour.ask(asked.query, 0.0, asked.step).vector

    without = exact(0.0, 0)
    each = [exact(cell, 1 if plan.unit == "example" else _ROWS) for cell in _CELLS]
    pairs = [(without, one) for one in each]
    if plan.level == "local":  # where a client's data is replaced
        pairs += combinations(each, 2)
    return max(float(np.linalg.norm(one - other)) for one, other in pairs)


def _noise(asked: _Asked, plan: Mechanism) -> float:
    """The deviation of what hides one answer, less any part that another step or site shares."""

    def variance(clients: int) -> float:
        values, offsets = asked.sites.values[:0], np.zeros(clients + 1, np.int64)
        empty = replace(asked.sites, values=values, offsets=offsets, persons=None)
        steps = range(1 + math.ceil(_DRAWS / sum(asked.query.lengths)))
        answers = [empty.ask(asked.query, asked.noise_multiplier, step).vector for step in steps]
        return float(np.var(answers, axis=0, ddof=1).mean())

    if (alone := variance(1)) and plan.clients_add_noise:
        correlation = variance(2) / (2 * alone) - 1
        alone *= 1 - correlation**2
    return math.sqrt(max(alone, 1e-300))
