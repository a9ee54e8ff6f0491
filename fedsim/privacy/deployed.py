"""A guarantee's words for real sites, which send far less than a simulation records."""

from collections.abc import Mapping

from fedsim.privacy.planning import LEVELS
from fedsim.privacy.secure_aggregation import SIMULATED

_BESIDE = (
    "how long a site takes to reply, whether it fails, or the tuning of settings. Nor other runs "
    "on the same data, whose spend adds to this one's."
)
_TOLD = {
    "sample": "The number of {units} that each site trains on, which leaves with no noise. Nor",
    "local": "Which sites take part,",
    "client": (
        "Each site's updates, training loss, numbers of rows and scores on its own rows, which the "
        "server sees with no noise, and who was in each round. Nor"
    ),
}


def as_deployed(stated: Mapping[str, str], level: str | None, unit: str) -> dict[str, str]:
    words = {heading: text.replace(SIMULATED, "") for heading, text in stated.items()}
    if level in LEVELS and "Assumes" in stated:
        told = _TOLD[level].format(units="persons" if unit == "person" else "rows")
        words["Not covered"] = f"{told} {_BESIDE}"
    return words
