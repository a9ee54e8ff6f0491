"""DP-SGD inside each client (Abadi et al., arXiv 1607.00133)."""

import operator
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

import numpy as np

from fedsim.data.federation import Indices
from fedsim.dpsgd.optimizer import Clipping
from fedsim.dpsgd.steps import Length, PrivateRound
from fedsim.privacy.guarantee import ThreatModel
from fedsim.privacy.mechanism import PerClientMechanism, Terms
from fedsim.rounds.samplers import Sampler

_clipping = lru_cache(maxsize=1024)(Clipping)  # checking one for each client would show


class SampleLevel(PerClientMechanism):
    level = "sample"
    unit = "example"
    clips_examples = True
    disclosed_splits = ("train",)
    threat_model = ThreatModel(
        unit="One training example, added to or removed from one client.",
        adversary="Everyone, the server included: each client noises every step that it takes.",
        assumptions=(
            "Each client's number of training examples is public, and so are the cohorts. Which "
            "client holds each row is fixed beforehand. A person with several examples is "
            "protected less, without data.person_column. Sample weights depend only on their own "
            "example."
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
        total_steps: Callable[[int, int], int] = lambda steps, epoch: steps,
    ) -> None:
        """`total_steps` is a client method's, which may train more than once in a round."""
        rates = np.minimum(1, batch_size / np.maximum(sizes, 1))
        self._epochs = np.maximum(1, np.round(sizes / batch_size)).astype(np.int64)  # in steps
        distinct, places = np.unique(self._epochs, return_inverse=True)
        totals = np.array([total_steps(steps or epochs * n, n) for n in distinct.tolist()])
        steps_per_round = np.where(sizes > 0, totals[places], 0).astype(np.int64)
        super().__init__(terms, sampler, sizes, rates, steps_per_round)
        self.dp_sgd = self
        self.expected_batches = np.minimum(sizes, batch_size)
        self._microbatch_size = microbatch_size

    def paid_steps(self, client: int) -> int:
        return int(self.steps_per_round[client])

    def expected_batch(self, client: int) -> int:
        return int(self.expected_batches[client])

    def steps(self, client: int, length: Length) -> int:
        return operator.index(length.steps or length.epochs * self._epochs[client])

    def plan(self, round: int, client: int, rows: np.ndarray, length: Length) -> PrivateRound:
        """Poisson batches, at the very rate that the client's account is charged."""
        size, steps = len(rows), self.steps(client, length)
        if steps > self.paid_steps(client):
            raise RuntimeError(f"{steps} private steps are more than the round is charged for")
        again = f" {length.training}" if length.training else ""  # each draws afresh
        if (rate := self.rates[client]) < 1:
            picks = self._source("poisson batches" + again, round, client).poisson_sample(
                steps * size, rate
            )
            drawn, ends = (
                rows[picks % size],
                picks.searchsorted(size * np.arange(steps + 1)).tolist(),
            )
            batches = [drawn[first:end] for first, end in pairwise(ends)]
        else:
            batches = [rows] * steps
        clipping = _clipping(self.clip, self.expected_batch(client), self._microbatch_size)
        return PrivateRound(
            batches,
            clipping,
            self._source("slots" + again, round, client),
            self._source("noise" + again, round, client),
            float(self.noise_multipliers[client]) * clipping.sensitivity,
        )
