"""The totals of a site's ledger: as figures for the server's report, and in words for the site."""

import math

from fedsim.deploy.folders import DEFAULT_DELTA, SiteFolder, SiteTerms
from fedsim.deploy.site.ledger import SiteLedger
from fedsim.deploy.site.run_rules import is_old
from fedsim.deploy.spend import Gap, Spend
from fedsim.privacy.accounting import joint_epsilon
from fedsim.privacy.guarantee import rounded_up
from fedsim.privacy.planning import LEVELS


def totals(site: SiteFolder, asked: object) -> Spend:
    """At the level of its terms, or else at the one that is `asked` for.

    Never at both: a sample-level epsilon shows the site's size, which the local level hides.
    """
    ledger, terms = SiteLedger(site.ledger), site.settings.privacy
    level = terms.level if terms else "sample" if asked == "sample" else "local"
    delta, gap = terms.delta if terms else DEFAULT_DELTA, _gap(site, ledger, level)
    told = Spend(requires=terms.level, budget=terms.epsilon, delta=delta) if terms else Spend()
    if gap in ("no noise", "two units"):
        return told.model_copy(update={"gap": gap})
    epsilon, colluding = (e if math.isfinite(e) else None for e in _epsilons(ledger, level, delta))
    spent = {"level": level, "epsilon": epsilon, "epsilon_if_all_collude": colluding}
    gap = "no noise" if epsilon is None else gap
    return told.model_copy(
        update=spent | {"has_shared_noise": ledger.has_shared_noise(level), "gap": gap}
    )


def describe_spend(site: SiteFolder) -> str:
    ledger, terms = SiteLedger(site.ledger), site.settings.privacy
    delta, demand = terms.delta if terms else DEFAULT_DELTA, _describe_terms(terms)
    if bare := _without_noise(ledger):
        return f"{demand} No epsilon covers it: {bare:,} of its updates and scores had no noise."
    if ledger.mixes_units():
        return f"{demand} No epsilon covers it: some runs protected persons, and some examples."
    sentences = [_describe_level(ledger, level, delta) for level in LEVELS if ledger.spend(level)]
    if len(sentences) > 1:
        sentences.append("Neither figure covers the updates that left at the other level.")
    if any(release.of_persons for release in ledger.releases):
        sentences.append("At the sample level, that is for a person's rows at this site alone.")
    if _has_old_runs(site, ledger):
        sentences.append("An earlier fedsim began some of those runs, so that may not hold.")
    return " ".join([demand, *sentences])


def _epsilons(ledger: SiteLedger, level: str, delta: float) -> list[float]:
    """Against the server and, under shared noise, if all other sites collude."""
    if ledger.has_shared_noise(level):
        return [ledger.shared_epsilon(whom, delta) for whom in ("server", "everyone")]
    return [joint_epsilon(ledger.spend(level), delta), math.inf]


def _gap(site: SiteFolder, ledger: SiteLedger, level: str) -> Gap | None:
    if _without_noise(ledger):
        return "no noise"
    if ledger.mixes_units():
        return "two units"
    if any(release.level != level for release in ledger.releases):
        return "other level"
    return "earlier fedsim" if _has_old_runs(site, ledger) else None


def _without_noise(ledger: SiteLedger) -> int:
    return sum(not release.noise_multiplier for release in ledger.releases)


def _has_old_runs(site: SiteFolder, ledger: SiteLedger) -> bool:
    return any(is_old(site.path / "runs" / run) for run in {each.run for each in ledger.releases})


def _describe_terms(terms: SiteTerms | None) -> str:
    if terms is None:
        return "This site sets no terms: it takes part with whatever privacy the server asks for."
    if terms.epsilon is None:
        return f"This site requires noise at the {terms.level} level, and sets no budget."
    return f"This site's budget is epsilon {terms.epsilon:g} at the {terms.level} level."


def _describe_level(ledger: SiteLedger, level: str, delta: float) -> str:
    server, everyone = (
        rounded_up(epsilon) if math.isfinite(epsilon) else "without limit"
        for epsilon in _epsilons(ledger, level, delta)
    )
    if not ledger.has_shared_noise(level):
        return f"It has spent {server} at delta {delta:g}, at the {level} level."
    return (
        f"At delta {delta:g} and the sample level, it has spent {server} against the server, and "
        f"{everyone} if all other sites collude."
    )
