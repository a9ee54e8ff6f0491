"""Warnings about a site's own table. They stay at the site, and change nothing that it sends."""

import logging
from collections.abc import Iterator

import numpy as np

from fedsim.data.federation import Federation
from fedsim.data.tables.loader import read_sets
from fedsim.data.tables.scales import TableScales
from fedsim.data.tables.schema import Column
from fedsim.data.tables.suggestions import person_column
from fedsim.data.tables.table import Notes
from fedsim.deploy.cohort import Layout
from fedsim.deploy.notices import quietly
from fedsim.deploy.site.cohort import codes_of
from fedsim.errors import describe, listed, quoted
from fedsim.experiment.settings import DataSettings

logger = logging.getLogger(__name__)

_FAR = 3  # scales between the median and the schema's shift
_TIMES = 8  # by which the spread may differ from the schema's scale
_FEWEST = 10  # values, to judge a column by


def warn_of_table(own: Federation, settings: DataSettings, path: str) -> None:
    if not isinstance(table := own.open_scales, TableScales):
        return
    try:
        with quietly():
            found = [*_of_columns(table), *_of_persons(table, settings, path)]
    except Exception as error:  # no check may keep the site out of a run
        found = [f"The table could not be checked: {describe(error)}."]
    for warning in found:
        logger.warning("%s", warning)
    if found:
        logger.info("Those warnings stay at this site, and do not change what it sends.")


def _of_columns(table: TableScales) -> Iterator[str]:
    layout = Layout(table.schema)
    missing = {c.name: (codes_of(c, table.column(c.name)) < 0).mean() for c in layout.columns}
    if gaps := [f"{quoted(name)} ({share:.0%})" for name, share in missing.items() if share > 0.5]:
        yield f"Mostly missing, or in no category of the schema: {', '.join(gaps)}."
    constant = []
    for column in layout.numbers:
        cells = np.asarray(table.column(column.name))
        if len(numbers := cells[~np.isnan(cells)]) < _FEWEST:
            continue
        if numbers.min() == numbers.max():
            constant.append(column.name)
        elif column.name not in table.names and _is_off_scale(column, numbers):
            yield (
                f"{quoted(column.name)} may be in other units than the schema's. Here its median "
                f"is {np.median(numbers):.4g} and its standard deviation {numbers.std():.4g}, and "
                f"the schema expects about {column.shift:.4g} and {column.scale:.4g}."
            )
    if constant:
        yield (
            f"The same in every row: {listed(constant, 20)}. If that value stands for a missing "
            "one, leave those cells empty."
        )


def _is_off_scale(column: Column, numbers: np.ndarray) -> bool:
    """A yes or a no may be rare at one site, and so vary little."""
    ratio = numbers.std() / column.scale
    is_narrow = ratio < 1 / _TIMES and len(np.unique(numbers)) > 2
    is_far = abs(np.median(numbers) - column.shift) > _FAR * column.scale
    return bool(is_far or is_narrow or ratio > _TIMES)


def _of_persons(table: TableScales, settings: DataSettings, path: str) -> Iterator[str]:
    if settings.person_column is not None:
        return
    alone = settings.model_copy(update=dict.fromkeys(("test", "validation", "client_column")))
    sets, names = read_sets(path, alone, table.schema, by_cell=False, notes=Notes())
    used = {column.name for column in Layout(table.schema).columns}
    if name := person_column(sets["source"], [name for name in names if name not in used]):
        yield (
            f"{quoted(name)} seems to name persons, and some have several rows. Their rows may be "
            "both trained on and scored, and epsilon protects one row and not a person. Ask for "
            "folders with data.person_column set, or keep one row for each."
        )
