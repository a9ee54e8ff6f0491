"""Which encoding a file is read in does not depend on what its rows say."""

import io
import random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fedsim import text as decoding
from fedsim.text import read_text

TEXT = "site;dose in µg;price\nSüd;1,5;3 €\nCafé;2,5;4 €\n"
WESTERN = bytes([*range(32, 127), *range(161, 256), 128, 138, 150]).decode("cp1252")


def find_encoding(content):
    return decoding.find_encoding(io.BytesIO(content))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("text", [TEXT, TEXT * 300, "a,y\n1,0\n", "0.1,0.2,1\n" * 99], ids=range(4))
def test_text_as_programs_save_it(text, encoding, line_end, tmp_path):
    (file := tmp_path / "a.csv").write_text(text, encoding, newline=line_end)
    assert read_text(file) == text


@given(row=st.text(st.characters(exclude_categories=["C", "Z"])), copies=st.integers(1, 50))
@example(row="# coding: cp1252", copies=1)
@example(row="§¶†‡!?", copies=50)
@example(row="é😀", copies=50)
def test_no_row_changes_how_utf_8_is_read(row, copies):
    text = f"{row * copies}\n{TEXT}"
    assert find_encoding(text.encode()) == "utf-8"


@given(row=st.text(WESTERN), copies=st.integers(1, 50))
@example(row="À", copies=24)
def test_nor_windows_1252(row, copies):
    text = f"{TEXT}{row * copies}\n"
    assert find_encoding(text.encode("cp1252")) == "cp1252"


@pytest.mark.parametrize("row", ["é😀" * 50, "ЖéΩ€§" * 20, "名前" * 50], ids=range(3))
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_nor_utf_16(row, encoding):
    assert find_encoding(f"{row}\n{TEXT * 100}".encode(encoding)) == encoding


ODD_ROWS = [
    '<meta charset="cp1252">',
    '<meta charset="utf-8">',
    '<?xml version="1.0" encoding="koi8-r"?>',
    "\x1b[31mred\x1b[0m",
    "\x1b$B$3$s\x1b(B",  # ISO-2022-JP
    "+ZeVnLIqe-",  # UTF-7
    "a\x00b\x01\x1a",
]


@pytest.mark.parametrize("row", ODD_ROWS, ids=range(len(ODD_ROWS)))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "cp1252"])
def test_declarations_escapes_and_control_characters_are_only_text(row, encoding):
    assert find_encoding(f"{row}\n{TEXT * 100}".encode(encoding)) == encoding


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_whole_file_counts(encoding):
    assert find_encoding(("Nord;1\n" * 200_000 + "Süd;2\n").encode(encoding)) == encoding


@pytest.mark.parametrize("place", range(-4, 2))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-32"])
def test_a_character_may_lie_across_two_blocks(encoding, place, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK", 64)
    text = "a,y\n" + "1" * (188 + place) + "😀" + "2" * 200 + "é"
    (file := tmp_path / "a.csv").write_text(text, encoding)
    assert read_text(file) == text


@pytest.mark.parametrize("end", ["", "\x1a", "\x1a" * 99], ids=range(3))
@pytest.mark.parametrize("start", ["a", "ARROW1", "%PDF-", "GIF89a", "ID3", "OTTO"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
def test_short_text_is_not_taken_for_a_binary_format(encoding, start, end, tmp_path):
    for text in (f"{start},y\n1,{word}{end}" for word in ("cafe", "café")):
        (file := tmp_path / "a.csv").write_text(text, encoding)
        assert read_text(file) == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"name,y\n\x8d\x81,10\n", "not in UTF-8"),
        (TEXT.encode("utf-16")[:-1], "not in UTF-8"),
        (TEXT.encode() + b"Caf\xc3", "not in UTF-8"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(99)), "binary"),
        (b"name,y\n\x01\x02,10\n", "control characters"),
    ],
    ids=range(5),
)
def test_other_bytes_are_refused(content, cause):
    with pytest.raises(UnicodeError, match=f"{cause}.* Save it as UTF-8"):
        find_encoding(content)


@pytest.mark.parametrize(
    ("encoding", "empty"),
    [
        *[(encoding, "\0") for encoding in ("utf-8", "cp1252", "utf-16")],
        *[(encoding, "") for encoding in ("utf-16-le", "utf-16-be", "utf-32", "utf-32-be")],
    ],
)
def test_a_table_with_many_empty_cells(encoding, empty, tmp_path):
    rng = random.Random(0)
    for _ in range(60):
        cells = [empty] * rng.choice([1, 3, 30]) + ["12.5", rng.choice(["north", "Zürich"])]
        rows = [["a", "b", "c"], *(rng.choices(cells, k=3) for _ in range(rng.choice([2, 400])))]
        text = "".join(rng.choice(",;|\t").join(row) + "\n" for row in rows)
        content = text.replace("\n", rng.choice(["\n", "\r\n"])).encode(encoding)
        (file := tmp_path / "a.csv").write_bytes(content)
        assert read_text(file) == text
