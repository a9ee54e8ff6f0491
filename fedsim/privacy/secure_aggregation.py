"""What secure aggregation promises, and what it refuses. The sum is in `rounds.secure_sum`."""

from collections.abc import Iterable

from fedsim.data.federation import Indices
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.rounds.server import ServerStrategy

FEWEST_SITES = 3  # of two, each could take its own update from the sum

SIMULATED = " A simulation has the same sum, and no masks."
PROMISE = (
    "Across real sites, the server sees only the sum of the updates, provided that it follows the "
    "protocol and that each site has checked the others' fingerprints. Sites that collude with it "
    f"can take their own updates off that sum.{SIMULATED} The protocol has had no outside "
    "cryptographic review."
)
WITHOUT_NOISE = {
    "Guarantee": "No epsilon. The sum and the models can still give examples away.",
    "Secure aggregation": PROMISE,
    "Not covered": "Each site's numbers of rows, and the totals of its scores on its own rows.",
}


def refuse_settings(experiment: Experiment) -> None:
    server, privacy, faults = experiment.server, experiment.privacy, experiment.faults
    if not server.secure_aggregation:
        if privacy and privacy.noise == "shared":
            raise InputError(
                "privacy.noise: a share of the noise protects little until it is summed. Set "
                "server.secure_aggregation = true."
            )
        return
    waits = "every round waits for every site"
    refuse_first(
        "secure aggregation",
        [
            (
                privacy and privacy.level == "client",
                "privacy.level",
                'the roster is public, and the client level needs secret cohorts. Use "sample"',
            ),
            (experiment.client.compression, "client.compression", "masks do not compress"),
            (server.buffer, "server.buffer", waits),
            (not server.picks_uniformly, "server.sampler", "every site is in every round"),
            (faults and faults.dropout, "faults.dropout", waits),
            (faults and faults.deadline, "faults.deadline", waits),
        ],
    )


def refuse_roster(weights: Indices, cohort_size: int, strategy: ServerStrategy) -> None:
    count, empty = len(weights), int((weights == 0).sum())
    refuse_first(
        "secure aggregation",
        [
            (
                count < FEWEST_SITES,
                "data.clients",
                f"a sum hides nothing among fewer than {FEWEST_SITES} sites, and there are {count}",
            ),
            (
                cohort_size != count,
                "server.clients_per_round",
                f"all {count:,} sites are in every round",
            ),
            (
                empty,
                "data.clients",
                f"a site with no training rows hides no other, and there are {empty:,} such",
            ),
            (
                not strategy.needs_only_mean,
                "server.strategy",
                f"there are no single updates for {strategy.name} to read. Use FedAvg, another "
                "built-in strategy that averages, or server.optimizer",
            ),
        ],
    )


def refuse_first(mechanism: str, refusals: Iterable[tuple[object, str, str]]) -> None:
    """Each is whether it applies, its key, and the reason."""
    for applies, key, reason in refusals:
        if applies:
            raise InputError(f"{key}: this cannot go with {mechanism}, where {reason}.")
