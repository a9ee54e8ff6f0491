"""`fedsim deploy describe`: the consortium's cohort table."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flwr.serverapp import Grid

from fedsim.deploy import protocol
from fedsim.deploy.cohort import FEWEST, ExactFigures, Layout, categories
from fedsim.deploy.scales import schema_in
from fedsim.deploy.server.statistics import RemoteSites
from fedsim.deploy.server.survey import Row, Survey, groups_of, write_table
from fedsim.errors import InputError
from fedsim.experiment import Experiment
from fedsim.privacy.statistics import moments
from fedsim.privacy.statistics.queries import Moments, Noised, Query

logger = logging.getLogger(__name__)

HEADER = ["column", "figure", "category", "site", "value", "noise", "note"]
ALL = "all sites"

_CLEAR = 3  # deviations of its noise, below which a count is too unsure to divide by


@dataclass(frozen=True)
class _Figure:
    value: float | None = None
    noise: float | None = None  # its standard error
    note: str = ""


_WITHHELD, _HIDDEN = _Figure(note="withheld"), _Figure(note="hidden by noise")


@dataclass(frozen=True)
class _Cohort:
    counts: list[list[_Figure]]  # as `Layout.counts` has them
    moments: list[tuple[_Figure, _Figure]]
    unit: str = "rows"


def experiment_for(deployed: Experiment) -> Experiment:
    """With no model, so that a site need not have approved any code."""
    kept = {"seed", "data", "privacy", "deploy"}
    return Experiment(**deployed.model_dump(include=kept, exclude_unset=True))


def describe(
    app: Path, grid: Grid, out: Path, epsilon: float | None, only: Sequence[str] = ()
) -> None:
    if (schema := schema_in(app)) is None:
        raise InputError("A cohort table needs a table, and this deployment's data is not one.")
    layout, survey = Layout(schema), Survey.begin(app, grid, epsilon, only)
    clients, sites = survey.able(survey.terms), None

    def write(client: int, facts: dict[str, Any]) -> Any:
        return survey.addressed(client, **facts)

    if epsilon:
        steps = 1 + moments.STEPS * bool(layout.numbers)
        sites = RemoteSites(
            survey.messenger, protocol.DESCRIBE, clients, protocol.SURVEY_LEVEL, steps, write
        )
        pool = _noised(layout, sites, survey.noise_multiplier(steps))
        clients = sites.clients
    else:
        told = survey.exact(protocol.DESCRIBE, clients, write, partial(_checked, layout))
        clients, pool = list(told), lambda group: _exact(layout, [told[c] for c in group])
    groups = groups_of({client: survey.roster.sites[client] for client in clients}, ALL)
    rows = [row for name, group in groups.items() for row in _rows(layout, name, pool(group))]
    write_table(out, HEADER, rows)
    if any(row[-1] == _WITHHELD.note for row in rows):
        logger.info(
            "Sites withhold a figure that fewer than %d rows or persons are behind, and any count "
            "that would give it away.",
            FEWEST,
        )
    if sites and layout.numbers:
        logger.info(
            "Outlying values are clipped, which narrows the SD of a column with long tails."
        )
    survey.say_cost(sites)


def _rows(layout: Layout, site: str, cohort: _Cohort) -> Iterator[Row]:
    def row(column: str, figure: str, found: _Figure, category: str = "") -> Row:
        return [column, figure, category, site, found.value, found.noise, found.note]

    (total,), *counts = cohort.counts
    spreads = iter(cohort.moments)
    yield row("", cohort.unit, total)
    for column, (missing, *present) in zip(layout.columns, counts, strict=True):
        if column.type == "category":
            for name, count in zip(categories(column), present, strict=True):
                yield row(column.name, "count", count, name)
        else:
            mean, deviation = next(spreads)
            unit = ", in days from 1970" * (column.type == "date")
            yield row(column.name, f"mean{unit}", mean)
            yield row(column.name, "standard deviation", deviation)
        yield row(column.name, "share missing", _share(missing, total))


def _share(part: _Figure, total: _Figure) -> _Figure:
    if part.value is None or total.value is None:
        return _WITHHELD
    if total.value <= _CLEAR * (total.noise or 0):
        return _HIDDEN
    share = min(part.value / total.value, 1)
    noise = part.noise and total.noise and math.hypot(part.noise, share * total.noise) / total.value
    return _Figure(share, noise, part.note)


def _checked(layout: Layout, told: dict[str, Any]) -> ExactFigures:
    found = ExactFigures.model_validate(told)
    if ([*map(len, found.counts)], len(found.moments)) != (
        layout.counts.lengths,
        len(layout.numbers),
    ):
        raise ValueError("its figures are not of the schema's columns")
    return found


def _exact(layout: Layout, sites: list[ExactFigures]) -> _Cohort:
    """What a site withheld is left out of the pooled figure, and the note says so."""

    def count(cells: Sequence[int | None]) -> _Figure:
        if not (shown := [cell for cell in cells if cell is not None]):
            return _WITHHELD
        return _Figure(sum(shown), note="at least" * (len(shown) < len(cells)))

    def spread(place: int, of_counts: int) -> tuple[_Figure, _Figure]:
        known = []
        for site in sites:
            if found := site.moments[place]:  # a withheld count of missing cells is a small one
                known.append((site.counts[of_counts][1] or site.counts[0][0] or 1, *found))
        if not known:
            is_empty = all(site.counts[of_counts][1] == 0 for site in sites)
            return (_Figure(note="no values"),) * 2 if is_empty else (_WITHHELD, _WITHHELD)
        sizes, means, deviations = np.array(known).T
        mean = means[0] if len(known) == 1 else np.average(means, weights=sizes)
        squares = (sizes - 1) @ deviations**2 + sizes @ (means - mean) ** 2
        pooled = deviations[0] if len(known) == 1 else math.sqrt(squares / (sizes.sum() - 1))
        holders = sum(site.counts[of_counts][1] != 0 for site in sites)
        note = "of some sites" * (len(known) < holders)
        return _Figure(float(mean), note=note), _Figure(float(pooled), note=note)

    by_column = zip(*(site.counts for site in sites), strict=True)
    counts = [[*map(count, zip(*each, strict=True))] for each in by_column]
    numbers = [at for at, column in enumerate(layout.columns, 1) if column.type != "category"]
    return _Cohort(counts, [spread(*each) for each in enumerate(numbers)])


def _noised(layout: Layout, sites: RemoteSites, sigma: float) -> Callable[[list[int]], _Cohort]:
    """Asks the sites. What it returns reads any group's figures from their answers."""
    asked: list[Query] = []

    def ask(query: Query) -> Noised:
        asked.append(query)
        return sites.ask(query, sigma)

    ask(layout.counts)
    estimates = None
    if layout.numbers:
        estimates, _ = moments.ask_for_moments(ask, layout.places_of_numbers)

    def pool(group: list[int]) -> _Cohort:
        found = sites.total(group, 0)
        counts = [
            [_Figure(max(round(count), 0), found.deviation) for count in each.tolist()]
            for each in found.by_column(layout.counts)
        ]
        spreads = _spreads(estimates, asked[-1], sites.total(group, -1)) if estimates else []
        return _Cohort(counts, spreads, "persons" if sites.of_persons & set(group) else "rows")

    return pool


def _spreads(
    estimates: Callable[[Noised], list[moments.Estimate | None]], last: Query, sums: Noised
) -> list[tuple[_Figure, _Figure]]:
    def read(sums: Noised) -> dict[str, float]:
        found = {at: each for at, each in enumerate(estimates(sums)) if each}
        return {f"{k}{at}": getattr(found[at], k) for at in found for k in ("mean", "deviation")}

    def figures(at: int, each: moments.Estimate | None) -> tuple[_Figure, _Figure]:
        if not (each and each.count > _CLEAR * sums.deviation):
            return _HIDDEN, _HIDDEN
        # A variance that the noise could have made is only a floor, with too small an error.
        is_clear = (each.deviation / radii[at]) ** 2 > _CLEAR * sums.deviation / each.count / 2
        deviation = _Figure(each.deviation, errors[f"deviation{at}"]) if is_clear else _HIDDEN
        return _Figure(each.mean, errors[f"mean{at}"]), deviation

    assert isinstance(last, Moments)
    errors, radii = moments.noise_errors(read, sums), last.radii
    return [figures(*each) for each in enumerate(estimates(sums))]
