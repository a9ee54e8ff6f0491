"""Who took part in a deployed run, and what each site has spent in it and in all its runs."""

from typing import Any

from fedsim.results.metrics import MISSING
from fedsim.results.report.charts import shorten
from fedsim.results.report.numbers import count, epsilon
from fedsim.results.report.page import Fact, Section, Table
from fedsim.results.run import Run

Site = dict[str, Any]  # an entry of the summary's `sites`

_GAPS = {
    "no noise": "no limit: some left with no noise",
    "two units": "no limit: it mixed persons and rows",
    "other level": ", and more at another level",
    "earlier fedsim": ", if its earliest runs hold",
}


def sites_of(run: Run) -> list[Site]:
    """Empty for a simulation. An earlier fedsim's summary lists none, and its tables say less."""
    if "sites" in run.summary or not run.summary.get("deployed"):
        return run.summary.get("sites", [])
    table = run.clients.set_index("client").reindex(run.classes["client"])
    table = table.reindex(columns=["examples", "rounds", "epsilon"]).fillna({"rounds": 0})
    cells = table.astype(object).where(table.notna(), None).itertuples()
    is_rows = run.summary.get("train_examples") is not None
    return [
        {"name": name, "size": rows if is_rows else None, "rounds": rounds, "epsilon": spent}
        for name, rows, rounds, spent in cells
    ]


def level_of(run: Run) -> str | None:
    return (run.summary.get("privacy") or {}).get("level")


def unit_of(run: Run) -> str:
    """Of the sizes that the sites told."""
    has_persons = level_of(run) == "sample" and "person_column" in run.settings.get("data", {})
    return "person" if has_persons else "row"


def sites_fact(run: Run) -> Fact:
    sites = sites_of(run)
    trained = [site for site in sites if site["rounds"]]
    sizes = [site["size"] for site in trained]
    detail = "" if None in sizes else f"with {count(sum(sizes), unit_of(run))} to train on"
    return Fact("Sites that trained", f"{len(trained):,} of {len(sites):,}", detail)


def sites_section(run: Run) -> Section | None:
    if not (sites := sites_of(run)):
        return None
    notes = [
        "A site is charged for every round that was sent to it, whether or not a reply came."
    ] * (level_of(run) in ("sample", "local"))
    if level_of(run) == "client":
        notes.append("Who trained in which round must stay secret, so keep this page private.")
    notes.append(
        "The last column is the site's own word, from its ledger as this run ended. ethics.html, "
        "beside this file, is one page on what left the sites."
    )
    return Section("Sites", notes, lead=sites_table(run, sites))


def sites_table(run: Run, sites: list[Site], hides_cohorts: bool = False) -> Table:
    rounds = run.summary.get("rounds") or 0
    columns = {
        "Site": [shorten(site["name"], 40) for site in sites],
        "Trained in": [_part(site, rounds, hides_cohorts) for site in sites],
    }
    if not hides_cohorts and any(site["size"] is not None for site in sites):
        columns[f"Training {unit_of(run)}s"] = [count(site["size"]) for site in sites]
    if run.summary.get("epsilon") is not None:
        columns["Epsilon of this run"] = [epsilon(site.get("epsilon")) for site in sites]
    columns["Its own epsilon over all runs"] = [spent_in_all(site.get("spend")) for site in sites]
    return Table.of_columns("Each site", columns)


def _part(site: Site, rounds: int, hides_cohorts: bool) -> str:
    if site.get("absent"):
        return "none: absent from the start"
    if hides_cohorts:
        return "secret"
    part = f"{site['rounds']:,.0f} of {count(rounds, 'round')}"
    if site.get("failed"):
        return f"{part}; it failed, declined or was away"
    return f"{part}; its budget then ran out" if site.get("sat_out") else part


def spent_in_all(spend: dict[str, Any] | None) -> str:
    if not spend:
        return "not reported"
    if spend["epsilon"] is None:
        return _GAPS.get(spend["gap"], MISSING)
    words = epsilon(spend["epsilon"]) + (f" of {spend['budget']:g}" if spend["budget"] else "")
    words += f" at δ = {spend['delta']:g}" * bool(spend["epsilon"])
    if spend["has_shared_noise"]:
        alone = spend["epsilon_if_all_collude"]
        words += f"; {'no limit' if alone is None else epsilon(alone)} if all others collude"
    return words + _GAPS.get(spend["gap"], "")
