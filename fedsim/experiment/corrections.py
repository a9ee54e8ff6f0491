"""Correcting the mistakes in a hand-typed TOML file that can mean only one thing."""

import re
import tomllib
import unicodedata
from typing import Any

from pydantic import BaseModel

from fedsim.experiment.bounds import parse_toml
from fedsim.experiment.sections import Named, kinds_of, table_of

_STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*'|#.*)""")
_WINDOWS_PATH = re.compile(r'(?<![\\"])"((?:[A-Za-z]:)?[^"\\=]*(?:\\[^"\\]+)+\\?)"')
_PATH_KEY = re.compile(r"(?i)\s*(data\.)?(source|folder|test|validation|schema)\s*=")
_CURLY_QUOTES = str.maketrans("\u201c\u201d\u201e\u2018\u2019", '"""\'\'')
_BARE_WORD = re.compile(r"(\s*[\w.-]+\s*=\s*)([^\W\d][\w./*:-]*)(\s*(?:#.*)?)")


def parse(text: str) -> dict[str, Any]:
    """Only lines that TOML rejects are changed, and paths, where `\\t` would become a tab."""
    lines = [_with_slashes(line) for line in text.split("\n")]
    while True:
        try:
            return parse_toml("\n".join(lines) + "\n")
        except tomllib.TOMLDecodeError as error:
            place = re.search(r" \(at line (\d+), column \d+\)", str(error))
            if not place:
                raise ValueError(f"not valid TOML: {error}. Is a bracket left open?") from None
            line = lines[at := int(place[1]) - 1]
            lines[at] = _corrected(line)
            if lines[at] == line:
                cause = str(error).removesuffix(place[0])
                if "overwrite" in cause or "twice" in cause:
                    cause = "it is set twice. Remove one"
                shown = line.strip()[:100]
                raise ValueError(f"not valid TOML in line {at + 1}, {shown!r}: {cause}.") from None


def _with_slashes(line: str) -> str:
    if not _PATH_KEY.match(line) or re.search(r"\\u[0-9a-fA-F]{4}", line):
        return line
    return _WINDOWS_PATH.sub(lambda path: path[0].replace("\\", "/"), line)


def _corrected(line: str) -> str:
    if line.lstrip().startswith("```"):
        return ""
    parts = _STRING_OR_COMMENT.split(line)
    for at in range(0, len(parts), 2):  # outside strings
        part = unicodedata.normalize("NFKC", parts[at]).translate(_CURLY_QUOTES)
        part = re.sub("[\u200b\ufeff]", "", part).replace("\N{MINUS SIGN}", "-")
        if not re.search("[\"']", part):
            part = re.sub(r"(?i)(=\s*)(true|false)\b", lambda m: m[1] + m[2].lower(), part)
            part = re.sub(r"(=\s*-?)(?:0,|\.)(?=\d)", r"\g<1>0.", part)
        parts[at] = part
    line = _with_slashes("".join(parts))
    bare = _BARE_WORD.fullmatch(line)
    if bare and bare[2] not in ("true", "false", "inf", "nan"):
        return f'{bare[1]}"{bare[2]}"{bare[3]}'
    return line


def normalized(table: dict[str, Any], schema: type[BaseModel]) -> dict[str, Any]:
    """With keys and choices in the schema's letter case, and numbers out of their quotes."""
    result: dict[str, Any] = {}
    for key, value in table.items():
        usual = re.sub("[ -]", "_", folded(key))
        name = usual if usual in schema.model_fields and usual not in (*table, *result) else key
        field = schema.model_fields.get(name)
        result[name] = _as_expected(value, field.annotation) if field else value
    return result


def _as_expected(value: Any, annotation: Any) -> Any:
    kinds, table = list(kinds_of(annotation)), table_of(annotation)
    if isinstance(value, dict):
        return normalized(value, table) if table else value
    if isinstance(value, str) and table and issubclass(table, Named):
        return normalized({"name": value}, table)["name"]
    if isinstance(value, str):
        text = folded(value)
        if text in kinds:
            return text
        if bool in kinds and text in ("true", "false"):
            return text == "true"
        if {int, float} & set(kinds) and re.fullmatch(r"-?\d{1,19}(\.\d+)?(e[+-]?\d+)?", text):
            value = int(text) if text.isdecimal() else float(text)
    is_whole = isinstance(value, float) and value.is_integer()
    return int(value) if is_whole and int in kinds and float not in kinds else value


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().lower()
