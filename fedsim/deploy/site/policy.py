"""A site's own policy, which no setting of the server's overrides."""

from collections.abc import Sequence

from fedsim.deploy.folders import SiteFolder, SiteTerms
from fedsim.deploy.protocol import Refusal
from fedsim.deploy.site.ledger import Release, SiteLedger, locked
from fedsim.experiment import Experiment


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


def has_room(site: SiteFolder, plan: Sequence[Release]) -> bool:
    """Whether the budget covers all of `plan`, beside what is spent."""
    if not ((terms := site.settings.privacy) and terms.epsilon):
        return True
    ledger = SiteLedger(site.ledger)
    ledger.releases += plan[:-1]  # only in memory
    if ledger.mixes_units(plan[-1]):  # its first release is then declined, and says why
        return True
    return _affords(ledger, plan[-1], 0, terms)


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
