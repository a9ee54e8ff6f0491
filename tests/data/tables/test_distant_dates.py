"""pandas 2 reads only the years 1678 to 2261, and pandas 3 reads all. fedsim reads them alike."""

from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedsim.data.tables import values
from fedsim.data.tables.table import Notes, Table, Text
from tests.data.loading import all_rows, load

DATES = [
    date(9999, 12, 31),
    date(2400, 2, 29),
    date(2262, 5, 1),
    date(1600, 3, 1),
    date(2024, 1, 31),
]
FORMS = ["%Y-%m-%d", "%Y-%m-%dT00:00:00Z", "%d.%m.%Y", "%m/%d/%Y", "%d %b %Y", "%b %d, %Y 00:00"]


@pytest.fixture(params=["as installed", "with the years of pandas 2"])
def _pandas(request, monkeypatch):
    def within_nanoseconds(texts, **options):
        days = parse(texts, **options)
        return np.where(np.abs(days) < 2**63 / 86_400e9, days, np.nan)

    parse = values._parsed_days
    if request.param != "as installed":
        monkeypatch.setattr(values, "_parsed_days", within_nanoseconds)


@pytest.mark.usefixtures("_pandas")
@pytest.mark.parametrize("form", FORMS)
def test_days_are_those_of_pythons_calendar(form, tmp_path):
    impossible = date(2400, 2, 29).strftime(form).replace("2400", "2500")
    cells = Text.of(np.array([*(day.strftime(form) for day in DATES), impossible], dtype=object))
    table = Table(tmp_path, {"end": cells}, np.arange(len(cells)))
    expected = [(day - date(1970, 1, 1)).days for day in DATES]
    found = values.read_dates(cells, "end", table, None, Notes())
    np.testing.assert_array_equal(found, [*expected, np.nan])


@pytest.mark.parametrize("kind", ["csv", "date32", "timestamp[us]"])
def test_the_year_9999_is_pointed_out(kind, tmp_path, caplog):
    ends = [date(2024, 1, 1), date(2024, 1, 3), date(9999, 12, 31)] * 4
    if kind == "csv":
        pd.DataFrame({"end": ends, "y": [0, 1] * 6}).to_csv(file := tmp_path / "a.csv", index=False)
    else:
        columns = {"end": pa.array(ends).cast(kind), "y": [0, 1] * 6}
        pq.write_table(pa.table(columns), file := tmp_path / "a.parquet")
    days = np.array([day.toordinal() for day in ends])
    x, _ = all_rows(load(file, label="y", test_fraction=0.0).train)
    np.testing.assert_allclose(x[:, 0], (days - days.mean()) / days.std(), 1e-5)
    assert "Dates of 'end' in the year 9999, taken as they are: 4, the first at" in caplog.text
    caplog.clear()
    never = ["9999-12-31", "9999-12-31 00:00:00"]
    x, _ = all_rows(load(file, label="y", test_fraction=0.0, missing=never).train)
    assert x[:3].tolist() == [[-1, 0], [1, 0], [0, 1]] and "9999" not in caplog.text
