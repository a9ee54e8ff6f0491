"""A table as a booktabs tabular, in which users' text stays text."""

import re
import unicodedata
from collections.abc import Sequence

from fedsim.results.report.page import Table

_ESCAPES = {
    **{letter: f"\\{letter}" for letter in "#$%&_{}"},
    # After the \\ that ends a row, these would begin its arguments.
    **{letter: f"{{{letter}}}" for letter in "[]*`"},
    **{letter: f"${letter}$" for letter in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
}
_GREEK = re.compile(r"GREEK (SMALL|CAPITAL) LETTER (\w+)")
_OWN_CAPITALS = "ΓΔΘΛΞΠΣΥΦΨΩ"  # TeX has no name for those that look like Latin ones


def tabular(table: Table, notes: Sequence[str]) -> str:
    """For `\\input` inside a table environment. The notes, for its caption, are comments."""
    # A unit, or the target, goes on a second line, which keeps the columns narrow.
    titles, units = zip(
        *(re.split(r", | (?=to )|$", c, maxsplit=1) for c in table.columns), strict=True
    )
    heads = [titles, units] if any(units) else [titles]
    lines = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% {_on_one_line(note)}" for note in notes),
        rf"\begin{{tabular}}{{@{{}}l{'r' * (len(table.columns) - 1)}@{{}}}}",
        r"\toprule",
        *map(_row, heads),
        r"\midrule",
        *map(_row, table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def escaped(text: str) -> str:
    text = "".join(map(_letter, unicodedata.normalize("NFC", _on_one_line(text))))
    text = re.sub(r"(?<![\w-])-(?=\d)", "$-$", text)  # a minus sign
    return re.sub(r"-(?=-)", "-{}", text).replace("$$", "${}$")  # no dash, and no display


def _row(cells: Sequence[str]) -> str:
    return " & ".join(map(escaped, cells)) + r" \\"


def _letter(letter: str) -> str:
    greek = _GREEK.fullmatch(unicodedata.name(unicodedata.normalize("NFKC", letter)[0], ""))
    if greek and greek[2] != "OMICRON" and (greek[1] == "SMALL" or letter in _OWN_CAPITALS):
        name = greek[2].lower().replace("lamda", "lambda")
        return f"$\\{name if greek[1] == 'SMALL' else name.title()}$"
    return _ESCAPES.get(letter, letter)


def _on_one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
