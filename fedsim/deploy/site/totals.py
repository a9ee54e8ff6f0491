"""The totals of a site's ledger, for the server's report."""

import math

from fedsim.deploy.folders import DEFAULT_DELTA, SiteFolder
from fedsim.deploy.site.ledger import SiteLedger
from fedsim.deploy.site.run_rules import is_old
from fedsim.deploy.spend import Gap, Spend
from fedsim.privacy.accounting import joint_epsilon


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
    if is_shared := ledger.has_shared_noise(level):
        figures = [ledger.shared_epsilon(whom, delta) for whom in ("server", "everyone")]
    else:
        figures = [joint_epsilon(ledger.spend(level), delta), math.inf]
    epsilon, colluding = (each if math.isfinite(each) else None for each in figures)
    spent = {"level": level, "epsilon": epsilon, "epsilon_if_all_collude": colluding}
    gap = "no noise" if epsilon is None else gap
    return told.model_copy(update=spent | {"has_shared_noise": is_shared, "gap": gap})


def _gap(site: SiteFolder, ledger: SiteLedger, level: str) -> Gap | None:
    releases = ledger.releases
    if not all(release.noise_multiplier for release in releases):
        return "no noise"
    if ledger.mixes_units():
        return "two units"
    if any(release.level != level for release in releases):
        return "other level"
    runs = {release.run for release in releases}
    return "earlier fedsim" if any(is_old(site.path / "runs" / run) for run in runs) else None
