"""What a run releases beside its models, at what noise, and the words for it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import count
from typing import Any

from fedsim.data.federation import Target
from fedsim.privacy.accounting import subsampled_gaussian as gaussian
from fedsim.privacy.accounting.rdp import Kinds
from fedsim.privacy.guarantee import PUBLIC, rounded_up
from fedsim.privacy.statistics import moments, scores
from fedsim.privacy.statistics.queries import Ask
from fedsim.privacy.statistics.sites import Sites

KEY = "privacy.statistics_epsilon"
_STILL_PUBLIC = (
    "The columns' names and types, the categories, the classes and any scale that the schema gives "
    "are public."
)

Scales = dict[str, dict[str, float] | None]  # for each column, the fields of its `Estimate`


@dataclass
class Statistics:
    """Every client answers every query, so each account is charged all of the steps."""

    columns: Sequence[str] = ()  # whose scales are released before the first round
    split: str | None = None  # whose scores are released after the last
    noise_multiplier: float = 0.0
    scales: Scales = field(default_factory=dict)

    def calibrate(self, epsilon: float, delta: float) -> None:
        """So that the releases, with no training, would spend `epsilon`."""
        steps = self.scale_steps + self.score_steps
        self.noise_multiplier = gaussian.calibrate(1, steps, epsilon, delta)

    @property
    def scale_steps(self) -> int:
        return moments.STEPS if self.columns else 0

    @property
    def score_steps(self) -> int:
        """For each model that is scored."""
        return scores.STEPS if self.split else 0

    def kinds(self, steps: int) -> Kinds:
        """So many of its steps, as an accountant takes them."""
        return ((1.0, self.noise_multiplier, steps),) if steps else ()

    def release_scales(self, sites: Sites) -> None:
        """The sites' values are `columns`, in order. A run does this once, and keeps `scales`."""
        found = moments.estimate_moments(self._ask(sites, 0), range(len(self.columns)))
        self.scales = {
            name: asdict(each) if each else None
            for name, each in zip(self.columns, found, strict=True)
        }

    def release_scores(
        self, sites: Sites, first_step: int, target: Target, bins: int
    ) -> dict[str, Any]:
        """Once `Mechanism.charge_scores` has given `first_step`."""
        found = scores.estimate_scores(self._ask(sites, first_step), target, bins)
        return {"split": self.split, **found}

    def _ask(self, sites: Sites, first_step: int) -> Ask:
        steps = count(first_step)
        return lambda query: sites.ask(query, self.noise_multiplier, next(steps))

    def statement(
        self, stated: dict[str, str], steps: int, delta: float, by_clients: bool
    ) -> dict[str, str]:
        """A guarantee whose epsilon includes `steps` of these, with what it then covers."""
        if not steps or "Assumes" not in stated:
            return stated
        has_scores = steps > self.scale_steps
        covered = ["the noised counts and scales in schema.json"] * bool(self.columns)
        covered += [f"the noised scores on clients' {self.split} rows"] * has_scores
        alone = rounded_up(gaussian.epsilon(1, self.noise_multiplier, steps, delta))
        who = "Each client adds all the noise to its own" if by_clients else "The server noises the"
        unit = " A row that is held out is protected like one that trains." * has_scores
        words = (
            f"That epsilon also covers {' and '.join(covered)}. {who} histograms and clipped "
            f"sums.{unit} With no training, these would cost each account epsilon {alone}."
        )
        assumed, left = stated["Assumes"], stated["Not covered"]
        left = left.replace("scores on", "the exact sizes and scores of")
        if self.columns:
            assumed, left = (
                assumed.replace(PUBLIC, _STILL_PUBLIC),
                left.replace("scaling", "columns"),
            )
        first = {"Guarantee": stated["Guarantee"], "Statistics": words}
        secret = stated["Randomness"].replace("the model,", "the model and these statistics,")
        return first | stated | {"Assumes": assumed, "Not covered": left, "Randomness": secret}
