"""The client level without secret sampling: DP-FTRL, whose noise is correlated over the rounds."""

import math
from dataclasses import asdict, astuple, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.data.federation import Indices
from fedsim.dpsgd.noise import with_noise
from fedsim.dpsgd.statistics import ClipStatistics
from fedsim.errors import InputError
from fedsim.privacy.accounting import subsampled_gaussian as gaussian
from fedsim.privacy.accounting.rdp import Kinds
from fedsim.privacy.accounting.toeplitz import Participation, Toeplitz, ToeplitzAccount
from fedsim.privacy.client_level import ClientLevel
from fedsim.privacy.guarantee import guarantee
from fedsim.privacy.mechanism import Terms
from fedsim.randomness import stream
from fedsim.rounds.samplers import Cohort
from fedsim.storage import load_state, save_state

_LAST_RELEASE = "checkpoint/release.safetensors"


class MinSeparationSampler:
    """Uniform among the clients that may take a turn. Its cohorts follow from the seed alone."""

    def __init__(self, seed: int, population: int, size: int, participation: Participation) -> None:
        self._seed, self._population, self._size = seed, population, size
        self._participation, self._drawn = participation, 0

    def draw(self, round: int) -> Cohort:
        if not 0 < self._drawn < round:  # so a resumed run draws its earlier rounds again
            self._drawn, self._turns, self._free_from = 0, *np.zeros((2, self._population), int)
        most = self._participation.most_turns or math.inf
        while self._drawn < round:
            self._drawn += 1
            free = np.flatnonzero((self._free_from <= self._drawn) & (self._turns < most))
            source = stream(self._seed, "cohort", self._drawn)
            picked = source.choice(free, min(self._size, len(free)), replace=False)
            self._turns[picked] += 1
            self._free_from[picked] = self._drawn + self._participation.separation
        # The account counts turns apart in releases, so a skipped round would bring them nearer.
        return Cohort(np.sort(picked).tolist(), placeholders=self._size, may_be_skipped=False)


class MinSeparationLevel(ClientLevel):
    """The guarantee holds for any cohorts that keep to `participation`, even public ones."""

    def __init__(
        self,
        terms: Terms,
        sizes: Indices,
        cohort_size: int,
        participation: Participation,
        fitted_for: int | None,
    ) -> None:
        """The noise is fitted for so many rounds. With none, it is independent."""
        super().__init__(terms, sizes, cohort_size)
        self.sampler = MinSeparationSampler(terms.seed, len(sizes), cohort_size, participation)
        self.rates = np.ones(1)  # no amplification is claimed
        self.participation, self._fitted_for = participation, fitted_for
        self._buffers: Tensor | None = None  # as secret as the noise
        self._release_file: Path | None = None
        self._released: dict[str, Any] | None = None  # in a round that no checkpoint has

    @cached_property
    def noise(self) -> Toeplitz:
        rounds = self._fitted_for
        return Toeplitz.fitted(rounds, self.participation) if rounds else Toeplitz()

    def _new_accounts(self, beside: Kinds) -> Any:
        multiplier, delta = self.update_multiplier, self.terms.delta
        return ToeplitzAccount(self.noise, self.participation, multiplier, delta, beside)

    def calibrate(self, rounds: int, epsilon: float) -> None:
        sigma = gaussian.calibrate(1, 1, epsilon, self.terms.delta, self._planned_beside)
        self.noise_multipliers = np.array(
            [sigma * self.noise.sensitivity(rounds, self.participation)]
        )
        self.calibrated_for, self._accounts = {"rounds": rounds, "epsilon": epsilon}, {}

    def release(self, round: int, total: Tensor) -> Tensor:
        """A secure round that is played again gives what it gave before. Fresh noise would be a
        second look at the earlier rounds' noise, and the same noise would cancel.
        """
        if self._released and self._released["round"] == round:
            self._buffers = self._released["buffers"]
            return self._released["mean"].to(total)
        mean = self._noised(round, total) / self.expected_cohort
        if self.secure and self._release_file:
            state = {"round": round, "mean": mean, "buffers": self._buffers}
            save_state(self._release_file, state, durably=True)
        return mean

    def _noised(self, round: int, total: Tensor) -> Tensor:
        source, deviation = self._source("noise", round), self.update_multiplier * self.clip
        noise = source.normal(total, deviation)
        noise = (noise.cpu() if noise.is_mps else noise).double()
        theta, omega = (noise.new_tensor(each)[:, None] for each in astuple(self.noise))
        buffers = (
            noise.new_zeros(len(theta), 1) if self._buffers is None else self._buffers.to(noise)
        )
        noise = noise - (omega * buffers).sum(dim=0)
        self._buffers = theta * buffers + noise
        self.statistics.add(ClipStatistics(signal=total.norm(), noise=float(noise.norm())))
        return with_noise(total, noise, source.spacing(deviation))

    def guarantee(self, epsilon: float | None) -> dict[str, str]:
        apart, turns = astuple(self.participation)
        threat = replace(
            self.threat_model,
            unit=(
                "One client's whole data: all its updates, replaced by zeros. It does not hide "
                "that the client was picked."
            ),
            assumptions=(
                f"The rounds in which a client trains are at least {apart:,} rounds apart"
                + (f", and there are at most {turns:,} of them" if turns else "")
                + ". Cohorts need not be secret or random. Clients have equal weight, and a "
                "person's data is all at one client. The checkpoint stays secret, since "
                "whoever has it may be able to undo the noise."
            ),
        )
        return guarantee(self.level, threat, epsilon, self.terms.delta, self.secure)

    def _ledger_header(self) -> dict[str, Any]:
        return super()._ledger_header() | asdict(self.noise) | asdict(self.participation)

    def open_ledger(self, path: Path) -> None:
        super().open_ledger(path)
        self._release_file = path.parent / _LAST_RELEASE

    def resume(self, state: dict[str, Any], ledger: Path, rounds_left: range) -> None:
        super().resume(state, ledger, rounds_left)
        if not self.secure:
            return
        file, done = ledger.parent / _LAST_RELEASE, rounds_left.start - 1
        self._released = load_state(file) if file.exists() else None
        if (self._released["round"] if self._released else 0) not in (done, done + 1):
            raise InputError(
                f"{file} and the checkpoint are not of the same moment, so rounds could be "
                "released twice. Restore both from one copy, or start a new run."
            )

    def state_dict(self) -> dict[str, Any]:
        buffers = None if self._buffers is None else self._buffers.cpu().numpy()
        return super().state_dict() | {"noise": asdict(self.noise), "buffers": buffers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.noise, buffers = Toeplitz(**state["noise"]), state.get("buffers")
        self._buffers = None if buffers is None else torch.from_numpy(buffers)


def participation_of(
    separation: int | None, turns: int | None, population: int, size: int, rounds: int
) -> Participation:
    """By default, turns are as far apart as full cohorts allow."""
    widest = population // size
    if separation and separation > widest:
        raise InputError(
            f"privacy.min_separation: {population:,} clients can fill cohorts of {size:,} only if "
            f"it is {widest:,} or less."
        )
    if turns and turns < (least := math.ceil(rounds * size / population)):
        raise InputError(
            f"privacy.max_participations: {rounds:,} cohorts of {size:,} need {least:,} turns or "
            "more from each client. Raise it, or lower rounds."
        )
    return Participation(separation or widest, turns)
