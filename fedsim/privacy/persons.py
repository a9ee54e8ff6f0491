"""The sample level for persons with several rows (Charles et al., arXiv 2407.07737).

Persons are Poisson-sampled, and the mean gradient of each one's rows is clipped as one. So a
client's account is that of DP-SGD, with persons in place of examples.
"""

import logging
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedsim.data.federation import ClientData, Indices
from fedsim.data.persons import KEY, most_clients, presences
from fedsim.dpsgd.steps import Length, PrivateRound
from fedsim.errors import InputError, counted
from fedsim.experiment.settings import PrivacySettings
from fedsim.privacy.accounting import joint_epsilon, rdp
from fedsim.privacy.accounting.per_client import Accounts
from fedsim.privacy.guarantee import ThreatModel, rounded_up
from fedsim.privacy.sample_level import SampleLevel

logger = logging.getLogger(__name__)

Overlaps = set[tuple[int, ...]]  # each set of several clients that holds some person

_MOST_COMPOSED = 16  # sets that get the tight accountant, which takes up to a second for each


def refuse_with_persons(settings: PrivacySettings) -> None:
    if settings.microbatch_size != 1:
        raise InputError(
            f"privacy.microbatch_size: with {KEY}, each person is a microbatch. Remove the key."
        )
    if settings.noise != "independent":
        raise InputError(
            f"privacy.noise: a person at several sites would move one sum by several clips, which "
            f'"{settings.noise}" noise does not cover. With {KEY}, use "independent".'
        )


def warn_of_shared_persons(train: ClientData, persons: Indices, level: str) -> None:
    """At the levels that protect clients, whose guarantee takes a person to be at only one."""
    if (most := most_clients(train.owners, persons[train.owned_rows])) > 1:
        logger.warning(
            "%s: some persons are at up to %d clients, but the %s level protects one client, so "
            'its epsilon does not hold for them. privacy.level = "sample" accounts for them.',
            *(KEY, most, level),
        )


class PersonLevel(SampleLevel):
    unit = "person"
    threat_model = ThreatModel(
        unit="One person, with all their rows, added or removed.",
        adversary=SampleLevel.threat_model.adversary,
        assumptions=(
            "Each client's number of persons is public, and so are the cohorts. All of a person's "
            "rows bear the same identifier, and which client holds them is fixed beforehand. "
            "Sample weights depend only on their own person's rows."
        ),
    )

    def __init__(
        self, *arguments: Any, train: ClientData, scored: ClientData | None = None, **options: Any
    ) -> None:
        """A deployment's server has the sizes alone, and its `train` names no persons.

        `scored` has the held-out rows whose scores are released, if any are.
        """
        super().__init__(*arguments, **options)
        self._persons = train.persons
        self._overlaps = None if train.persons is None else _overlaps(train.persons, train, scored)

    def plan(self, round: int, client: int, rows: np.ndarray, length: Length) -> PrivateRound:
        assert self._persons is not None
        _, places, counts = np.unique(self._persons[rows], return_inverse=True, return_counts=True)
        own = np.split(rows[np.argsort(places, kind="stable")], counts.cumsum()[:-1])
        drawn = super().plan(round, client, np.arange(len(counts)), length)
        batches = [np.concatenate([rows[:0], *(own[p] for p in each)]) for each in drawn.batches]
        return replace(drawn, batches=batches, persons=self._persons)

    def _new_accounts(self, beside: rdp.Kinds) -> Accounts:
        if not self._overlaps:
            return super()._new_accounts(beside)
        return _ComposedAccounts(
            self.rates, self.noise_multipliers, self.terms.delta, self._overlaps, beside
        )

    def allow(self, rounds: range) -> None:
        """Who is where is private, so it sets neither the noise nor the last round."""
        super().allow(rounds)
        if self._overlaps and self.has_noise:
            logger.warning(
                "%s: some persons are at up to %s, and those accounts add up to epsilon %s. "
                "privacy.epsilon limits each client alone, so lower it if that is too much. If "
                "the same identifier means different persons at different clients, make the "
                "identifiers differ.",
                *(KEY, counted(max(map(len, self._overlaps)), "client")),
                rounded_up(self.accounts.largest(self.allowed_steps)),
            )

    def guarantee(self, epsilon: float | None) -> dict[str, str]:
        stated = super().guarantee(epsilon)
        if "Protects" not in stated:
            return stated
        if self._overlaps is None:
            where = (
                "Epsilon is for a person at one site. Sites cannot see whom they share, and "
                "someone at k sites is covered only by the composition of those k accounts."
            )
        elif self._overlaps:
            where = (
                f"Some persons are at up to {max(map(len, self._overlaps))} clients. Epsilon "
                "composes their clients' accounts, and is that of the one who spends most. So "
                "the figure itself depends on who is where, which is taken to be public."
            )
        else:
            where = (
                "No identifier is at two clients. Someone at k clients would be covered only by "
                "the composition of those k accounts."
            )
        uncovered = f"{stated['Not covered']} Nor any count of rows."
        return stated | {"Protects": f"{stated['Protects']} {where}", "Not covered": uncovered}

    def summary(self, is_running: bool, warning: str | None) -> dict[str, Any]:
        facts = super().summary(is_running, warning)
        facts["privacy"] |= {"unit": self.unit, "persons": int(self.sizes.sum())}
        return facts

    def _ledger_header(self) -> dict[str, Any]:
        return super()._ledger_header() | {"unit": self.unit}


def _overlaps(of_rows: Indices, *splits: ClientData | None) -> Overlaps:
    each = [(data.owners, of_rows[data.owned_rows]) for data in splits if data]
    clients, persons = presences(*np.concatenate(each, axis=1))
    _, firsts, counts = np.unique(persons, return_index=True, return_counts=True)
    spans = zip(firsts[counts > 1].tolist(), counts[counts > 1].tolist(), strict=True)
    return {tuple(clients[first : first + count].tolist()) for first, count in spans}


class _ComposedAccounts(Accounts):
    """Clients sample and noise independently, so a person's steps at all of them compose."""

    def __init__(
        self,
        rates: np.ndarray,
        sigmas: np.ndarray,
        delta: float,
        overlaps: Overlaps,
        beside: rdp.Kinds = (),
    ) -> None:
        super().__init__(rates, sigmas, delta, beside)
        self._overlaps = overlaps

    def largest(self, steps: ArrayLike) -> float:
        counts: Indices = np.broadcast_to(steps, len(self._kind_of))
        spends = {self._spend(clients, counts) for clients in self._overlaps} - {()}
        screened = sorted(((rdp.epsilon(each, self._delta), each) for each in spends), reverse=True)
        largest = super().largest(steps)
        for done, (ceiling, spend) in enumerate(screened):
            if ceiling <= largest:
                break
            if done == _MOST_COMPOSED:
                _warn_of_loose_bound()
                return ceiling
            by_kind = {(rate, sigma): count for rate, sigma, count in spend}
            largest = max(largest, joint_epsilon(by_kind, self._delta))
        return largest

    def _spend(self, clients: tuple[int, ...], steps: Indices) -> rdp.Kinds:
        spend: Counter[tuple[float, float]] = Counter()
        for client in clients:
            spend[self._kinds[self._kind_of[client]]] += int(steps[client])
            for rate, sigma, count in self._beside:
                spend[rate, sigma] += count
        return tuple(sorted((*kind, count) for kind, count in spend.items() if count))


@cache
def _warn_of_loose_bound() -> None:
    logger.warning(
        "Persons are spread over too many sets of clients to compose each tightly. Epsilon is "
        "still an upper bound, but may be more than 2% above the true value."
    )
