"""A site's own policy, which no setting of the server's overrides."""

import math

from fedsim.deploy.folders import DEFAULT_DELTA, SiteFolder, SiteTerms
from fedsim.deploy.protocol import Refusal
from fedsim.deploy.site.ledger import Release, SiteLedger, locked
from fedsim.deploy.site.run_rules import is_old
from fedsim.experiment import Experiment
from fedsim.privacy.accounting import joint_epsilon
from fedsim.privacy.guarantee import rounded_up
from fedsim.privacy.planning import LEVELS


def check_policy(site: SiteFolder, experiment: Experiment, sites: int) -> None:
    """What can be refused before anything is spent."""
    privacy = experiment.privacy
    if site.settings.secure_aggregation and not experiment.server.secure_aggregation:
        raise Refusal("it requires server.secure_aggregation = true")
    if privacy and privacy.statistics_epsilon:
        check_statistics(site)
    if (policy := site.settings.privacy) is None:
        return
    if privacy is None or privacy.level != policy.level:
        raise Refusal(f'it requires privacy.level = "{policy.level}"')
    if privacy.noise_multiplier == 0:
        raise Refusal("it requires noise, and privacy.noise_multiplier is 0")
    most = policy.honest_sites
    if privacy.noise == "shared" and (privacy.honest_sites or sites) > (most or 0):
        raise Refusal(
            f"it allows privacy.honest_sites up to {most}"
            if most
            else "its terms have no honest_sites, and so allow no shared noise"
        )
    if (privacy.epsilon or 0) > (policy.epsilon or float("inf")) and privacy.delta <= policy.delta:
        raise Refusal(f"privacy.epsilon is above its budget of {policy.epsilon:g}")


def pay(site: SiteFolder, release: Release, planned: int) -> None:
    """On disk when this returns, so before the update or the scores leave."""
    with locked(site.ledger):
        ledger = SiteLedger(site.ledger)
        _check_release(ledger, release, planned, site.settings.privacy)
        ledger.charge(release)


def check(site: SiteFolder, release: Release, what: str = "that") -> None:
    """Refuses what `pay` would, and charges nothing."""
    with locked(site.ledger):
        _check_release(SiteLedger(site.ledger), release, 0, site.settings.privacy, what)


def check_statistics(site: SiteFolder) -> None:
    """They leave with no mask. Only a budget keeps their noise from being next to none."""
    terms = site.settings.privacy
    if site.settings.secure_aggregation and not (terms and terms.epsilon):
        raise Refusal(
            "it requires secure aggregation, so it sends statistics of its own only under a budget"
        )


def _check_release(
    ledger: SiteLedger,
    release: Release,
    planned: int,
    policy: SiteTerms | None,
    what: str = "this round",
) -> None:
    if policy and (release.level != policy.level or not release.noise_multiplier):
        raise Refusal(f'it requires noise at the level "{policy.level}"')
    if policy and policy.epsilon and ledger.mixes_units(release):
        raise Refusal("one budget cannot cover runs with and without data.person_column")
    if policy and policy.epsilon and not _affords(ledger, release, planned, policy):
        raise Refusal(f"{what} would pass its budget of epsilon {policy.epsilon:g}")


def _affords(ledger: SiteLedger, release: Release, planned: int, policy: SiteTerms) -> bool:
    assert policy.epsilon is not None
    if release.honest_sites or ledger.has_shared_noise(policy.level):
        return ledger.shared_epsilon(policy.against, policy.delta, release) <= policy.epsilon
    return ledger.affords(release, planned, policy.epsilon, policy.delta)


def earlier_runs(site: SiteFolder) -> list[str]:
    return list(dict.fromkeys(release.run for release in SiteLedger(site.ledger).releases))


def describe_spend(site: SiteFolder) -> str:
    ledger, policy = SiteLedger(site.ledger), site.settings.privacy
    if policy is None:
        demand = "This site sets no terms: it takes part with whatever privacy the server asks for."
    elif policy.epsilon is None:
        demand = f"This site requires noise at the {policy.level} level, and sets no budget."
    else:
        demand = f"This site's budget is epsilon {policy.epsilon:g} at the {policy.level} level."
    delta, sentences = policy.delta if policy else DEFAULT_DELTA, [demand]
    if bare := sum(not release.noise_multiplier for release in ledger.releases):
        return f"{demand} No epsilon covers it: {bare:,} of its updates and scores had no noise."
    if ledger.mixes_units():
        return f"{demand} No epsilon covers it: some runs protected persons, and some examples."
    for level in LEVELS:
        if ledger.has_shared_noise(level):
            sentences.append(_shared_spend(ledger, delta))
        elif spend := ledger.spend(level):
            epsilon = rounded_up(joint_epsilon(spend, delta))
            sentences.append(f"It has spent {epsilon} at delta {delta:g}, at the {level} level.")
    if len(sentences) > 2:
        sentences.append("Neither figure covers the updates that left at the other level.")
    if any(release.of_persons for release in ledger.releases):
        sentences.append("At the sample level, that is for a person's rows at this site alone.")
    if any(is_old(site.path / "runs" / release.run) for release in ledger.releases):
        sentences.append("An earlier fedsim began some of those runs, so that may not hold.")
    return " ".join(sentences)


def _shared_spend(ledger: SiteLedger, delta: float) -> str:
    server, everyone = (
        rounded_up(epsilon) if math.isfinite(epsilon) else "without limit"
        for epsilon in (ledger.shared_epsilon(whom, delta) for whom in ("server", "everyone"))
    )
    return (
        f"At delta {delta:g} and the sample level, it has spent {server} against the server, and "
        f"{everyone} if all other sites collude."
    )
