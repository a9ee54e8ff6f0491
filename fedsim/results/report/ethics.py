"""ethics.html: one printable page on what a deployed run did with the sites' data."""

import math
from collections.abc import Iterator
from pathlib import Path

from fedsim.privacy.deployed import as_deployed
from fedsim.privacy.secure_aggregation import WITHOUT_NOISE
from fedsim.results.report.charts import shorten
from fedsim.results.report.numbers import count
from fedsim.results.report.page import write_template
from fedsim.results.report.sites import Site, level_of, sites_of, sites_table, unit_of
from fedsim.results.run import Run

ETHICS = "ethics.html"
MOST_LISTED = 8  # sites, so that it stays one page
_FITS = 15  # sites and lines of the guarantee, above which the type is smaller

_NO_PRIVACY = {
    "Guarantee": (
        "None. No noise was added, and updates and models can give away the rows that they were "
        "trained on."
    )
}
_MEANING = (
    "Epsilon limits how much the results can depend on what is protected: with or without it, any "
    "outcome is at most exp(epsilon) times as likely, give or take a chance of delta. Lower is "
    "stronger. Below, a client is a site, an example is a row, and a cohort is a round's sites."
)
_ALWAYS = (
    "This page does not address what the model reveals about people in general, how it is used, "
    "the security of each site's own machines, or the legal basis of the work."
)


def write_ethics_page(run: Run) -> Path:
    sites, summary = sites_of(run), run.summary
    stated = _stated(run)
    uncovered = " ".join(filter(None, [stated.pop("Not covered", None), _ALWAYS]))
    stated.pop("Randomness", None)
    shown = sorted(sites, key=_spent, reverse=True)[:MOST_LISTED]
    more = len(sites) - len(shown)
    write_template(
        path := run.path / ETHICS,
        ETHICS,
        title=shorten(run.path.resolve().name, 50),
        introduction=_introduction(run, sites),
        sites=sites_table(run, shown if more else sites, level_of(run) == "client"),
        more=f"These have spent most. report.html lists the other {more:,}." * bool(more),
        sent=list(_sent(run)),
        seen=list(_seen(run)),
        guarantee=stated,
        meaning=_MEANING * (summary.get("epsilon") is not None),
        uncovered=uncovered,
        is_long=len(shown) + sum(map(len, stated.values())) / 100 > _FITS,
        version=(summary.get("versions") or {}).get("fedsim", ""),
    )
    return path


def _spent(site: Site) -> float:
    spend = site.get("spend") or {}
    if spend.get("gap") in ("no noise", "two units"):  # so no epsilon bounds it
        return math.inf
    return spend.get("epsilon") or site.get("epsilon") or 0


def _is_masked(run: Run) -> bool:
    return bool(run.settings.get("server", {}).get("secure_aggregation"))


def _stated(run: Run) -> dict[str, str]:
    usual = WITHOUT_NOISE if _is_masked(run) else _NO_PRIVACY
    stated = (run.summary.get("privacy") or {}).get("guarantee", usual)
    return as_deployed(stated, level_of(run), unit_of(run))


def _introduction(run: Run, sites: list[Site]) -> str:
    summary = run.summary
    ending = "" if run.is_complete else f" It is not complete: its status is {summary['status']}."
    return (
        f"Run {summary['deployed']} trained one model for {count(summary.get('rounds'), 'round')} "
        f"in a federation of {count(len(sites), 'site')}.{ending} In a round, the server sends the "
        "model to sites. Each trains it on its own rows, and sends back an update: the change to "
        "the model's weights. No row is sent."
    )


def _sent(run: Run) -> Iterator[str]:
    level, privacy = level_of(run), run.settings.get("privacy", {})
    adds_noise = level in ("sample", "local")
    if not adds_noise or privacy.get("noise_multiplier") == 0:
        noise = "with no noise"
    elif privacy.get("noise") == "shared":
        noise = "with the site's share of the noise"
    else:
        noise = "with noise that the site added"
    masks = ", and encrypted so that only the sum over all sites can be read" * _is_masked(run)
    yield f"An update in each round that it trained, {noise}{masks}."
    if level == "sample":
        yield f"The exact number of {unit_of(run)}s that it trains on."
    elif not adds_noise:
        loss = "Its training loss, in that sum too." if _is_masked(run) else "Its training loss."
        yield f"{loss} Any figures that the training method reports."
        yield (
            "Its exact numbers of rows. If it holds rows out, the exact totals of the model's "
            "scores on them, with their counts by class or the sums of their labels."
        )
    if privacy.get("statistics_epsilon"):
        yield "Noised counts and sums, for the columns' scales or the last model's scores."
    yield "Its name, any reason for declining a request, and its terms and total privacy spend."


def _seen(run: Run) -> Iterator[str]:
    if _is_masked(run):
        yield "The server's operator saw the sum of the updates, and each site's other replies."
    else:
        yield "The server's operator saw all of that, site by site."
    yield (
        "The sites saw each other's names, and the models that they were sent. From the models a "
        "site can estimate the others' combined updates."
        if level_of(run) != "client"
        else "The sites saw each other's names, and the models after the server added noise."
    )
    yield (
        "With fedsim's own server, all traffic is encrypted by TLS. An outsider on the network "
        "sees only who sends how much, and when"
        + ", which shows who was in each round." * (level_of(run) == "client")
        + "." * (level_of(run) != "client")
    )
    yield "Whoever is given the model can study it."
