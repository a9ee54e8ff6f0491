"""Numbers and dates as people write them."""

import math
import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from fedsim.data.tables.categories import fold, tidy
from fedsim.data.tables.table import Cells, Notes, Numbers, Table, Text
from fedsim.errors import InputError, quoted


def _pattern(decimal: str, groups: str) -> re.Pattern[str]:
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:[{groups}][0-9]{{2,3}})*[{groups}][0-9]{{3}}"
    digits = rf"(?:{whole})(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+"
    return re.compile(rf"([+-]?)[$€£¥₹]? ?((?:{digits})(?:e[+-]?[0-9]+)?|inf|infinity) ?([$€£%]?)")


_PATTERNS = {".": _pattern(".", ", '\u2019"), ",": _pattern(",", ". '\u2019")}
_ACCOUNTANTS_MINUS = re.compile(r"^(?:\((.+)\)|(.+)-)$")
_WITH_UNIT = re.compile(r"(.*[0-9]) ((?:[^\W\d]|°)[^ ]{0,9})")

_TIME = r"(?:,?[ t]\d\d?:\d\d.{0,25})?"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_YEAR_LAST = re.compile(rf"(\d\d?)([./-]) ?(\d\d?)\2 ?(?:\d{{4}}|\d\d){_TIME}")
_UNAMBIGUOUS = re.compile(
    rf"(?:\d{{4}}([./-])\d\d?\1\d\d?|\d\d?[ -]{_MONTH},?[ -]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})"
    + _TIME
)
_ZONE = re.compile(r"\d[Tt ]\d[\d:.,]*\s*[+-]")
_YEAR = re.compile(r"(?!0000)[0-9]{4}")
_CYCLE_YEARS, _CYCLE_DAYS = 400, 146_097  # after which the calendar repeats
_YEAR_9999 = 2_932_532  # days since 1970
# Spreadsheets count days from 1900. The range is 1927 to 2119.
_SERIAL_OF_1970, _SERIALS = 25_569, (10_000, 80_000)


def read_number(text: str, decimal: str) -> float:
    """NaN if it is none."""
    text = _ACCOUNTANTS_MINUS.sub(r"-\1\2", fold(text).replace("\N{MINUS SIGN}", "-"))
    match = _PATTERNS[decimal].fullmatch(text)
    if not match:
        return math.nan
    sign, digits, unit = match.groups()
    number = float(sign + re.sub(rf"[^0-9a-z+{decimal}-]", "", digits).replace(",", "."))
    return number / 100 if unit == "%" else number


def is_number(text: str) -> bool:
    if text.isascii() and text.removeprefix("-").replace(".", "", 1).isdecimal():
        return True
    return any(not math.isnan(read_number(text, decimal)) for decimal in ".,")


def decimal_mark(texts: Iterable[str]) -> str | None:
    """The mark that more of them can only be read with."""
    lead = sum(
        math.isnan(read_number(text, ",")) - math.isnan(read_number(text, "."))
        for text in texts
        if "." in text or "," in text
    )
    return None if not lead else "." if lead > 0 else ","


def without_unit(texts: list[str]) -> tuple[list[str], str | None]:
    """If most are numbers with one and the same unit, as in "12 kg"."""
    sample = map(_WITH_UNIT.fullmatch, map(tidy, texts[:200]))
    units = [match[2] for match in sample if match and is_number(match[1])]
    if len(set(units)) != 1 or 2 * len(units) < len(texts[:200]):
        return texts, None
    return [tidy(text).removesuffix(f" {units[0]}") for text in texts], units[0]


def read_numbers(cells: Text, name: str, table: Table, given: str | None, notes: Notes) -> Numbers:
    seen = decimal_mark(cells.values[:: len(cells.values) // 2000 + 1])
    decimal = (given if table.by_cell else None) or seen or given or table.decimal
    if decimal == "," != given:
        notes.infer_decimal(table.path)
    if seen and seen != decimal and table.sheet is None:
        what = f"Files with {quoted(name)} partly written with {seen!r}, though data.decimal is not"
        notes.add(what, str(table.path), cure="Where either could be meant, the key decides.")
    values = pd.Series(cells.values, dtype=object)
    numbers = np.full(len(values), np.nan)
    if decimal != ",":
        numbers[:] = pd.to_numeric(values, errors="coerce")
    for code in np.flatnonzero(np.isnan(numbers)):
        text = cells.values[code]
        numbers[code] = read_number(text, decimal or ".")
        if math.isnan(numbers[code]):  # a cell with the other mark, which can mean only one thing
            numbers[code] = read_number(text, "." if decimal == "," else ",")
        elif decimal is None and "," in text and not math.isnan(read_number(text, ",")):
            raise InputError(
                f"{table.place(int(np.argmax(cells.codes == code)))}: the comma of {quoted(text)} "
                f"in {quoted(name)} could mark decimals or thousands. Set data.decimal to "
                '"," or ".".'
            )
    return cells.spread(numbers, math.nan)


def is_date(text: str) -> bool:
    text = fold(text)
    return bool(_UNAMBIGUOUS.fullmatch(text) or _YEAR_LAST.fullmatch(text))


def read_dates(cells: Cells, name: str, table: Table, given: bool | None, notes: Notes) -> Numbers:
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
                notes.add(what, str(table.path), cure="Where either could be meant, it decides.")
        else:
            day_first = _is_day_first(unclear, cells, name, table, given)
        if given is None and not (day_first and all(m[2] == "." for m in unclear.values())):
            what = f"the order of day and month in {quoted(name)} is learnt from its cells"
            notes.infer("data.day_first", what, "Give it.")
        days[list(unclear)] = _days(values[list(unclear)], format="mixed", dayfirst=day_first)
    unread = np.isnan(days)
    days[unread] = _from_serials(pd.to_numeric(values[unread], errors="coerce").to_numpy(float))
    days = cells.spread(days, math.nan)
    what = f"Dates of {quoted(name)} in the year 9999, taken as they are"
    cure = 'If that stands for "never", list it in data.missing.'
    notes.add_rows(what, table, days >= _YEAR_9999, cells, cure)
    return days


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
    """pandas 2 reads only the years 1678 to 2261. Others are moved there by whole cycles."""
    days, moved, cycles = _parsed_days(texts, **options), {}, []
    for at, text in zip(*(unread := np.isnan(days)).nonzero(), texts[unread], strict=True):
        if (
            isinstance(text, str)
            and (year := _YEAR.search(text))
            and not "1678" <= year[0] < "2262"
        ):
            cycle, rest = divmod(int(year[0]) - 1800, _CYCLE_YEARS)
            moved[at] = _YEAR.sub(str(1800 + rest), text, count=1)
            cycles.append(cycle)
    if moved:
        near = _parsed_days(pd.Series(moved, dtype=object), **options)
        days[list(moved)] = near + np.array(cycles) * _CYCLE_DAYS
    return days


def _parsed_days(texts: pd.Series, **options: object) -> Numbers:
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
