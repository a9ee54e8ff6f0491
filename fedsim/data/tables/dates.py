"""Dates as people write them, turned into days since 1970."""

import math
import re

import numpy as np
import pandas as pd

from fedsim.data.tables.record import Record
from fedsim.data.tables.spelling import fold
from fedsim.data.tables.table import Cells, Numbers, Table, Text
from fedsim.data.wording import quoted
from fedsim.errors import InputError

_TIME = r"(?:,?[ t]\d\d?:\d\d.{0,25})?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_YEAR_LAST = re.compile(rf"(\d\d?)([./-]) ?(\d\d?)\2 ?(?:\d{{4}}|\d\d){_TIME}")
_UNAMBIGUOUS = re.compile(
    rf"(?:\d{{4}}([./-])\d\d?\1\d\d?|\d\d?[ -]{_MONTH},?[ -]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})"
    + _TIME
)
_ZONE = re.compile(r"\d[Tt ]\d[\d:.,]*\s*[+-]")
# Spreadsheets count days from 1900. The range is 1927 to 2119.
_SERIAL_OF_1970, _SERIALS = 25_569, (10_000, 80_000)


def is_date(text: str) -> bool:
    text = fold(text)
    return bool(_UNAMBIGUOUS.fullmatch(text) or _YEAR_LAST.fullmatch(text))


def read_dates(
    cells: Cells, name: str, table: Table, given: bool | None, record: Record
) -> Numbers:
    if not isinstance(cells, Text):
        return _from_serials(cells)
    values = pd.Series(cells.values, dtype=object)
    days = _days(values.mask(values.isin(["now", "today"])), format="ISO8601")  # pandas knows these
    rest = {code: fold(cells.values[code]) for code in np.flatnonzero(np.isnan(days)).tolist()}
    clear = [code for code, text in rest.items() if _UNAMBIGUOUS.fullmatch(text)]
    days[clear] = _days(values[clear], format="mixed")
    if unclear := {code: m for code, text in rest.items() if (m := _YEAR_LAST.fullmatch(text))}:
        if table.by_cell and given is not None:
            day_first = given
            if any(int(match[3 if given else 1]) > 12 for match in unclear.values()):
                what = f"Files with dates in {quoted(name)} that go against data.day_first"
                record.add(what, str(table.path), cure="Where either could be meant, it decides.")
        else:
            day_first = _is_day_first(unclear, cells, name, table, given)
        if given is None and not (day_first and all(m[2] == "." for m in unclear.values())):
            what = f"the order of day and month in {quoted(name)} is learnt from its cells"
            record.infer("data.day_first", what, "Give it.")
        days[list(unclear)] = _days(values[list(unclear)], format="mixed", dayfirst=day_first)
    unread = np.isnan(days)
    days[unread] = _from_serials(pd.to_numeric(values[unread], errors="coerce").to_numpy(float))
    return cells.spread(days, math.nan)


def _is_day_first(
    dates: dict[int, re.Match[str]], cells: Text, name: str, table: Table, given: bool | None
) -> bool:
    def shown(code: int) -> str:
        place = table.place(int(np.argmax(cells.codes == code)))
        return f"{place}: {quoted(cells.values[code])} in {quoted(name)}"

    day, month = ([code for code, m in dates.items() if int(m[part]) > 12] for part in (1, 3))
    if day and month:
        raise InputError(
            f"{shown(month[0])} has the month first, but {quoted(cells.values[day[0]])} has the "
            "day first. Write them alike, best as 2024-01-31."
        )
    if day or month:
        return bool(day)
    if given is not None:
        return given
    if either := [code for code, m in dates.items() if m[2] != "." and int(m[1]) != int(m[3])]:
        raise InputError(
            f"{shown(either[0])} could have the day or the month first. Set data.day_first to "
            "true or false, or write dates as 2024-01-31."
        )
    return True  # whoever writes dots puts the day first


def _days(texts: pd.Series, **options: object) -> Numbers:
    """Times with a zone are read apart, since pandas 2 would lend it to the next ones."""
    has_zone = texts.str.contains(_ZONE, na=False).to_numpy(bool)
    stamps = np.empty(len(texts), "datetime64[s]")
    for part in has_zone, ~has_zone:
        moments = pd.to_datetime(texts[part], errors="coerce", utc=True, **options)
        stamps[part] = moments.dt.tz_localize(None).to_numpy("datetime64[s]")
    return (stamps - np.datetime64(0, "s")) / np.timedelta64(1, "D")


def _from_serials(numbers: Numbers) -> Numbers:
    is_serial = (numbers >= _SERIALS[0]) & (numbers <= _SERIALS[1])
    return np.where(is_serial, numbers - _SERIAL_OF_1970, np.nan)
