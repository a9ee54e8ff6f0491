"""Files as people save them give the clean file's result, or a message with the place."""

import gzip
import io
import re
import unicodedata
import zipfile
from datetime import date

import openpyxl
import pandas as pd
import pytest
import torch

from fedsim.data.tables import delimited, limits, parser
from fedsim.errors import InputError
from tests.data.tables.sample import HEADER, as_text, features, inputs, labels, load, rows, write

TABLE = [HEADER, *rows()]
TEXT = as_text(TABLE)
LINES = TEXT.splitlines(keepends=True)


def changed(column, change, table=TABLE, only=None):
    body = [
        [change(c) if at == column and c and only in (None, n) else c for at, c in enumerate(row)]
        for n, row in enumerate(table[1:])
    ]
    return [table[0], *body]


def dated(form):
    return changed(4, lambda cell: date.fromisoformat(cell).strftime(form))


def with_commas(table):
    return changed(2, lambda cell: cell.replace(".", ","), table)


def workbook(*sheets, merged=()):
    book = openpyxl.Workbook()
    for table in sheets:
        sheet = book.create_sheet()
        for row in table:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(content := io.BytesIO())
    return content.getvalue()


FRAME = pd.read_csv(io.StringIO(TEXT), parse_dates=["seen on"])
TYPED = [HEADER, *FRAME.astype(object).where(FRAME.notna(), None).to_numpy().tolist()]
GERMAN = with_commas(changed(1, lambda c: f"{c[0]}.{c[1:].replace('.', ',')}"))
FORMS = {
    "semicolons": as_text(TABLE, ";"),
    "tabs": as_text(TABLE, "\t"),
    "bars": as_text(TABLE, "|"),
    "spaces": as_text([[c or "?" for c in row] for row in TABLE], " "),
    "sep line": "sep=;\n" + as_text(TABLE, ";"),
    "decimal commas": as_text(GERMAN, ";"),
    "quoted decimal commas": GERMAN,
    "grouped thousands": changed(1, lambda cell: f"${float(cell):,.2f}"),
    "units": changed(1, lambda cell: f"{cell} g"),
    "brackets for minus": changed(2, lambda cell: re.sub("-(.*)", r"(\1)", cell)),
    "exponents": changed(1, lambda cell: f"{float(cell):.6E}"),
    **{name: TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    "gzip": gzip.compress(TEXT.encode()),
    "windows line ends": TEXT.replace("\n", "\r\n"),
    "mac line ends": TEXT.replace("\n", "\r"),
    "no last line end": TEXT.strip(),
    "title": "Study, part 2\n\n" + TEXT,
    "padded title": "Study,,,,,\nExported,2024-01-01,,,,\n" + TEXT,
    "groups and units": [
        ["", "Body", "", "Stay", "", ""],
        HEADER,
        ["", "g", "%", "", "", ""],
        *rows(),
    ],
    "totals and a note": TEXT + "Total,70000,3,,,\nSource: the wards\n",
    "comments": "# a, b, c, d, e, f\n# more\n" + TEXT,
    "markdown": as_text([["", *row, ""] for row in [HEADER, ["---"] * 6, *rows()]], "|"),
    "row numbers from R": [HEADER, *([str(at), *row] for at, row in enumerate(rows(), 1))],
    "code fence": f"```csv\n{TEXT}```\n",
    "blank rows": "".join([*LINES[:3], "\n  \n,,,,,\n", *LINES[3:], ",,,,,\n\n"]),
    "repeated header": "".join([*LINES[:9], LINES[0], *LINES[9:]]),
    "trailing separators": "".join([LINES[0], *(line[:-1] + ",\n" for line in LINES[1:])]),
    "empty last column": TEXT.replace("\n", ",\n"),
    "all quoted": "".join('"' + '","'.join(row) + '"\n' for row in TABLE),
    "padded cells": as_text([[f" {cell} " for cell in row] for row in TABLE], ";"),
    "line break in a cell": TEXT.replace("A 1", '"A\n1"'),
    "capital names": [[name.upper() for name in HEADER], *rows()],
    "one capital label": changed(5, str.upper, only=0),
    "one capital site": changed(0, str.upper, only=1),
    "one loose accent": changed(3, lambda cell: unicodedata.normalize("NFD", cell), only=1),
    **{f"missing as {m}": [[c or m for c in row] for row in TABLE] for m in ("?", "NA", "-", "na")},
    **{f"dates as {f}": dated(f) for f in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y")},
    "dates with times": dated("%Y-%m-%dT01:00:00+01:00"),
    "excel": workbook([["A title"], [], *TYPED]),
    "parquet": FRAME.to_parquet(),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load(write(tmp_path_factory.mktemp("clean") / "a.csv", TEXT), client_column="site")


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_result(form, clean, tmp_path):
    found = load(write(tmp_path / "a.csv", FORMS[form]), client_column="site")
    assert found.fingerprint == clean.fingerprint
    assert (found.client_names, found.target.classes) == (("Nord", "Süd"), ("no", "yes"))
    assert features(found).popitem()[1]["shift"] == features(clean)["seen on"]["shift"]
    assert found.schema["features"][0]["shift"] == features(clean)["body mass"]["shift"]


def test_sites_may_differ_in_form_order_and_spelling(tmp_path):
    tables = [[HEADER, *rows(seed=seed)] for seed in range(4)]
    for at, table in enumerate(tables):
        write(tmp_path / "clean" / f"{at}.csv", table)
    serials = changed(
        4, lambda c: str((date.fromisoformat(c) - date(1899, 12, 30)).days), tables[0]
    )
    write(tmp_path / "odd/0.csv", [row[::-1] for row in serials])
    write(tmp_path / "odd/1.TSV", as_text(changed(5, str.title, tables[1]), "\t"))
    write(tmp_path / "odd/2.csv", [["Site", "Body_Mass", *HEADER[2:]], *tables[2][1:]])
    write(tmp_path / "odd/3.data", tables[3][1:])
    write(tmp_path / "odd/README.txt", "Notes")
    assert load(tmp_path / "odd").fingerprint == load(tmp_path / "clean").fingerprint


@pytest.mark.parametrize(
    "first", ["1,2,3,no", "?,?,?,no", "1,oops,3,no", "1,,,no", "0,1,2,no", ",,,no", "?,?,?,rare"]
)
def test_a_file_with_no_header_loses_no_row(first, tmp_path):
    text = f"{first}\n" + "".join(
        f"{n},{n % 3},{n % 5},{['no', 'yes'][n % 2]}\n" for n in range(15)
    )
    assert len(labels(load(write(tmp_path / "a.data", f"{text}{first}"), label=3))) == 17


def test_headers_that_do_not_stand_out(tmp_path):
    words = [[a, b] for a in ("red", "blue") for b in ("no", "yes")] * 3
    assert len(labels(load(write(tmp_path / "a.csv", words), label=1))) == 12
    assert len(labels(load(write(tmp_path / "a.csv", [["hue", "ok"], *words]), label=1))) == 12
    numbers = "# a outcome\n" + "".join(f"{n} {n % 2}\n" for n in range(12))
    assert list(features(load(write(tmp_path / "a.txt", numbers)))) == ["a"]
    years = [["2019", "2020", "outcome"], *([str(n), str(n % 4), str(n % 2)] for n in range(12))]
    file = write(tmp_path / "a.csv", years)
    assert list(features(load(file))) == ["2019", "2020"]
    assert list(features(load(file, label=-1, header=True))) == ["2019", "2020"]
    assert list(features(load(file, columns=["a", "b", "outcome"], header=True))) == ["a", "b"]


def test_a_stray_word_is_reported_and_the_column_stays_a_number(tmp_path, caplog):
    file = write(tmp_path / "a.csv", changed(1, lambda _: "heavy", only=6))
    found = load(file)
    assert f"{file}, line 8 ('heavy')" in caplog.text
    assert "heavy" not in str(found.schema)
    assert found.schema["read"]["notes"] == {
        "Cells of 'body mass' that are no number, taken as missing": 1
    }
    caplog.clear()
    assert load(file, missing="Heavy").fingerprint == found.fingerprint
    assert "heavy" not in caplog.text
    assert load(write(file, changed(1, lambda _: "", only=6))).fingerprint == found.fingerprint


@pytest.mark.parametrize(
    ("content", "message", "cure", "shift"),
    [
        ('"1,500",no\n"2,500",yes\n', "line 2: the comma of '1,500'", {"decimal": ","}, 2),
        ('"1,500",no\n"2,500",yes\n', "Set data.decimal", {"decimal": "."}, 2000),
        ("01/02/1970,no\n03/02/1970,yes\n", "line 2: '01/02/1970'", {"day_first": True}, 32),
        ("01/02/1970,no\n03/02/1970,yes\n", "Set data.day_first", {"day_first": False}, 30.5),
    ],
)
def test_what_is_ambiguous_needs_a_key(content, message, cure, shift, tmp_path):
    file = write(tmp_path / "a.csv", "a,outcome\n" + content * 6)
    with pytest.raises(InputError, match=message):
        load(file)
    assert features(load(file, **cure))["a"]["shift"] == shift


def test_several_sheets_need_a_key(clean, tmp_path):
    file = write(tmp_path / "a.xlsx", workbook([["a", "b"], [1, 2]], TYPED))
    with pytest.raises(InputError, match="'Sheet1', 'Sheet2' all hold data"):
        load(file)
    assert load(file, sheet="sheet2", client_column=0).fingerprint == clean.fingerprint


def test_keys_that_no_file_has_a_use_for(tmp_path):
    book = openpyxl.Workbook()
    for row in TYPED:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=r"data\.sheet: .* only 'Sheet'"):
        load(tmp_path / "a.xlsx", sheet="Data")
    with pytest.raises(InputError, match=r"data\.header: it does not apply"):
        load(write(tmp_path / "a.parquet", FORMS["parquet"]), header=False)


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    table = [["A title"], HEADER, *sorted(TYPED[1:], key=lambda row: row[0])]
    plain = load(write(tmp_path / "a.xlsx", workbook(table)), client_column="site")
    merged = workbook(table, merged=["A1:F1", "A3:A14", "A15:A40"])
    found = load(write(tmp_path / "b.xlsx", merged), client_column="site")
    assert found.train.sizes.tolist() == [12, 12] and found.fingerprint == plain.fingerprint


@pytest.mark.parametrize(
    ("saved", "is_reported"),
    [("><f>1+1</f><v/>", True), ("><f>1+1</f><v>2</v>", False), (' t="str"><f>""</f><v/>', False)],
)
def test_a_formula_with_no_saved_value_is_reported(saved, is_reported, tmp_path, caplog):
    with (
        zipfile.ZipFile(io.BytesIO(workbook(TYPED))) as old,
        zipfile.ZipFile(tmp_path / "a.xlsx", "w") as new,
    ):
        for name in old.namelist():
            cell = f'<c r="B3"{saved}</c>'.encode()
            new.writestr(name, re.sub(rb'<c r="B3".*?</c>', cell, old.read(name)))
    found = load(tmp_path / "a.xlsx")
    assert ("no saved value" in caplog.text and "a.xlsx, cell B3" in caplog.text) == is_reported
    assert ("flag_missing" in features(found)["body mass"]) == ("<v/>" in saved)


BAD = {
    "a.csv: the file is empty": "\n",
    "no rows below it": LINES[0],
    "line 4: the row has 2 cells, but the table has 6": "".join(
        [*LINES[:3], "Nord,1\n", *LINES[3:]]
    ),
    "line 26: the row has 7 cells": TEXT + "Nord,1,1,A,2024-01-01,no,more\n",
    "line 26: a quote": TEXT + 'Nord,1,1,"A,2024-01-01,no\n',
    "line 2: a quote": TEXT.replace("A 1", '"A 1', 1),
    "line 5: 'change' is infinite": changed(2, lambda _: "-inf", only=3),
    "line 5: 'change' is 1e+300, which is too large": changed(2, lambda _: "1e300", only=3),
    "no column 'outcome'. Did you mean 'outcomes'?": TEXT.replace("outcome", "outcomes"),
    "only one class": TEXT.replace(",yes", ",no"),
    "two columns are called 'ward'": TEXT.replace("change", "ward"),
    "has the month first, but": changed(4, lambda _: "01/31/2024", dated("%d/%m/%Y"), only=0),
    "Save it as .xlsx": b"\xd0\xcf\x11\xe0 and so on",
    "not a valid Excel workbook": FORMS["excel"][:500],
    "not a valid Parquet file": FORMS["parquet"][:500],
    "the file is binary": b"%PDF-1.7\n" + bytes(range(99)),
    "is not a table": "<!DOCTYPE html><p>Not found",
    "cannot be read": FORMS["gzip"][:-20],
}


@pytest.mark.parametrize("message", BAD)
def test_bad_files_name_the_place_and_the_cause(message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)) as refusal:
        load(write(tmp_path / "a.csv", BAD[message]))
    assert "a.csv" in str(refusal.value)


@pytest.mark.parametrize(("ward", "is_warned"), [("é", True), ("\x07", False)])
def test_windows_1252_is_warned_of_only_if_it_decides_a_letter(ward, is_warned, tmp_path, caplog):
    plain = TEXT.encode("ascii", "ignore").replace(b"A 1", ward.encode("cp1252"), 1)
    load(write(tmp_path / "a.csv", plain))
    assert ("Windows-1252" in caplog.text) == is_warned


@pytest.mark.parametrize("limit", ["FILE_BYTES", "COLUMNS", "CELLS", "INPUTS", "EXCEL_BYTES"])
def test_limits(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(InputError, match="more than the 5 that a table may have"):
        load(write(tmp_path / "a.xlsx", FORMS["excel"]))


@pytest.mark.parametrize("separator", [",", ";"])
def test_blocks_of_a_large_file_are_read_as_its_lines_are(separator, tmp_path, monkeypatch, caplog):
    table = [HEADER, *([c.replace("x, y", '"xy"') for c in row] for row in rows(1500))]
    table = changed(1, lambda cell: f"{float(cell) / 1000:.3f}", table)
    if separator == ";":
        table = changed(1, lambda cell: cell.replace(".", ","), with_commas(table))
    table[400][1], table[700][3] = "heavy", '"two\nlines"'
    table[900:900] = [HEADER, [""] * 6]
    file = write(tmp_path / "a.csv", as_text([*table, ["Total", "9", "", "", "", ""]], separator))
    by_line, told = load(file), caplog.text
    assert len(labels(by_line)) == 1500
    assert all(f"line {number}" in told for number in (401, 902, 1505))
    caplog.clear()
    monkeypatch.setattr(delimited, "BLOCK", 2000)
    monkeypatch.setattr(parser, "CHUNK", 9000)
    monkeypatch.setattr(parser, "CHUNK_PER_COLUMN", 1)
    assert torch.equal(inputs(load(file)), inputs(by_line))
    assert caplog.text == told
    for at in (1200, 1213):  # a short and a long row together have the right number of cells
        bad = [*table[:at], table[at][:-1], [*table[at], "more"], *table[at:]]
        with pytest.raises(InputError, match=f"line {at + 2}: the row has 5 cells"):
            load(write(file, as_text(bad, separator)))


def test_a_packed_file_is_not_unpacked_past_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "GZIP_BYTES", 5)
    with pytest.raises(InputError, match="unpacked bytes are more than the 5"):
        load(write(tmp_path / "a.csv.gz", FORMS["gzip"]))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_a_file_padded_with_nuls(encoding, tmp_path):
    plain = load(write(tmp_path / "a.csv", TEXT))
    padded = load(write(tmp_path / "b.csv", (TEXT + "\0" * 5000).encode(encoding)))
    assert padded.fingerprint == plain.fingerprint
