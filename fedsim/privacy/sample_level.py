"""DP-SGD inside each client (Abadi et al., arXiv 1607.00133)."""

from functools import lru_cache
from itertools import pairwise

import numpy as np

from fedsim.data.federation import Indices
from fedsim.dpsgd.optimizer import Clipping
from fedsim.dpsgd.steps import PrivateRound
from fedsim.privacy.guarantee import ThreatModel
from fedsim.privacy.mechanism import PerClientMechanism, Terms
from fedsim.rounds.samplers import Sampler

_clipping = lru_cache(maxsize=1024)(Clipping)  # checking one for each client would show


class SampleLevel(PerClientMechanism):
    level = "sample"
    clips_examples = True
    disclosed_splits = ("train",)
    threat_model = ThreatModel(
        unit="One training example, added to or removed from one client.",
        adversary="Everyone, the server included: each client noises every step that it takes.",
        assumptions=(
            "Each client's number of training examples is public, and so are the cohorts. Which "
            "client holds each row is fixed beforehand. A person with several examples is "
            "protected less. Sample weights depend only on their own example."
        ),
    )

    def __init__(
        self,
        terms: Terms,
        sampler: Sampler,
        sizes: Indices,
        *,
        batch_size: int,
        epochs: int = 1,
        steps: int | None = None,
        microbatch_size: int = 1,
    ) -> None:
        rates = np.minimum(1, batch_size / np.maximum(sizes, 1))
        each_round = steps or epochs * np.maximum(1, np.round(sizes / batch_size))
        steps_per_round = np.where(sizes > 0, each_round, 0).astype(np.int64)
        super().__init__(terms, sampler, sizes, rates, steps_per_round)
        self.dp_sgd = self
        self.expected_batches = np.minimum(sizes, batch_size)
        self._microbatch_size = microbatch_size

    def expected_sizes(self, client: int) -> tuple[int, ...]:
        return (int(self.expected_batches[client]),) * int(self.steps_per_round[client])

    def plan(self, round: int, client: int, rows: np.ndarray) -> PrivateRound:
        """Poisson batches, at the very rate and count that the client's account is charged."""
        size, steps = len(rows), int(self.steps_per_round[client])
        if (rate := self.rates[client]) < 1:
            picks = self._source("poisson batches", round, client).poisson_sample(
                steps * size, rate
            )
            drawn, ends = (
                rows[picks % size],
                picks.searchsorted(size * np.arange(steps + 1)).tolist(),
            )
            batches = [drawn[first:end] for first, end in pairwise(ends)]
        else:
            batches = [rows] * steps
        clipping = _clipping(self.clip, int(self.expected_batches[client]), self._microbatch_size)
        return PrivateRound(
            batches,
            clipping,
            self._source("slots", round, client),
            self._source("noise", round, client),
            float(self.noise_multipliers[client]) * clipping.sensitivity,
        )
