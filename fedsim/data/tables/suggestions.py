"""For `fedsim init`: the settings that a table probably needs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.tables import limits
from fedsim.data.tables.categories import MISSING, name_key, value_key, words_of
from fedsim.data.tables.codes import is_code
from fedsim.data.tables.column_types import (
    infer_kind,
    is_identifier,
    is_named_as_identifier,
    read_words,
)
from fedsim.data.tables.columns import resolve
from fedsim.data.tables.loader import read_sets
from fedsim.data.tables.settings import TableSettings
from fedsim.data.tables.table import Cells, Notes, Table, Text, joined
from fedsim.errors import InputError

# What each sign adds to a column's score as the label. First its whole name, or else a word in it.
_NAMES = {
    **dict.fromkeys(("label", "target", "outcome", "diagnosis"), 13),
    **dict.fromkeys(("class", "y", "response", "species"), 6),
    **dict.fromkeys(("sex", "gender", "male", "female", "age", "year"), -2),
}
_OUTCOME_WORD = 5
_OUTCOME_WORDS = {
    *("label", "target", "outcome", "diagnosis", "class", "result", "survived", "died", "death"),
    *("mortality", "readmitted", "disease", "churn", "churned", "attrition", "exited", "fraud"),
    *("default", "defaulted", "approved", "clicked", "converted", "spam", "price", "quality"),
}
_LAST, _FIRST, _YES_OR_NO, _GAPS = 3, 0.5, 2, -2
_ANSWERS = ({"0", "1"}, {"-1", "1"}, {"no", "yes"}, {"n", "y"}, {"false", "true"})
_YES = set(map(max, _ANSWERS))
_OF_SEVERAL_LABELS = {"label", "labels", "target", "outcome", "class", "tag", "y"}
_LEAST_UNNAMED = 3  # yes-or-no columns that end a table, before they are offered as its labels

_CLIENTS = (
    *("client", "site", "hospital", "clinic", "centre", "center", "institution", "silo"),
    *("bank", "branch", "school", "user", "device"),
)
_PERSONS = (
    *("person", "patient", "subject", "participant", "individual", "respondent", "customer"),
    *("member", "student", "employee", "user", "donor", "mrn", "pid", "usubj", "subj", "pat"),
)
_ROWS = 100_000
_KEY_ROWS, _KEY_COLUMNS = 10_000, 100  # each pair of columns is compared
_RUNNERS_UP = 3

Columns = dict[str, list[Cells]]  # the first rows of each file


@dataclass(frozen=True)
class Suggestions:
    settings: dict[str, Any] = field(default_factory=dict)  # keys of `[data]`
    other_labels: list[str | int] = field(default_factory=list)  # the likeliest first
    person: str | None = None  # a column that may name persons with several rows
    flags: list[str | int] = field(default_factory=list)  # columns that may all be labels


def suggest_settings(source: str, given: TableSettings) -> Suggestions:
    """The label, the client column, and what to do with codes, as far as `given` does not say."""
    if given.schema:
        return Suggestions()
    sets, names = read_sets(source, given, supplied=None, by_cell=False, notes=Notes())
    tables = sets["source"]

    def named(key: str, columns: Any) -> list[str]:
        return [resolve(c, names, f"data.{key}", tables[0]) for c in columns if c is not None]

    taken = named("drop", given.drop or ())
    for key in ("client_column", "weight_column", "person_column"):
        taken += named(key, [getattr(given, key)])
    labels, typed = named("label", given.label_columns), named("types", given.types or ())
    free = [name for name in names if name not in (*taken, *labels)]
    guesses: dict[str, Any] = {}
    if given.client_column is None and len(tables) == 1 and (site := _client(tables[0], free)):
        guesses["client_column"] = site
        free.remove(site)

    person = person_column(tables, free) if given.person_column is None else None
    columns, codes = _usable(tables, [*free, *labels], given)
    codes = [name for name in codes if name not in typed]
    # With a value for nearly every row, a code is no better as a category.
    identifiers = [name for name in codes if is_identifier(name, "category", columns[name])]

    def shown(chosen: list[str]) -> list[str | int]:
        return [name if names[0] != "column 0" else names.index(name) for name in chosen]

    others: list[str] = []
    flags: list[str] = []
    if not labels:
        candidates = {n: columns[n] for n in columns if n not in (*identifiers, person)}
        ranked, flags = _labels(candidates, given)
        if not ranked:
            raise InputError(
                f"{tables[0].path}: no column looks like one to predict. Add --set data.label=NAME."
            )
        labels = _named_alike(flags, candidates) if ranked[0] in flags else []
        labels = labels or ranked[:1]
        others = [name for name in ranked if name not in labels][:_RUNNERS_UP]
        flags = _last_ones(flags, candidates) if labels == list(candidates)[-1:] else []
        guesses = {"label": shown(labels) if labels[1:] else shown(labels)[0]} | guesses
    if categories := [name for name in codes if name not in identifiers]:
        guesses["types"] = (given.types or {}) | dict.fromkeys(categories, "category")
    dropped = [name for name in identifiers if name not in labels]
    if dropped and columns.keys() - {*labels, *dropped}:
        guesses["drop"] = [*(given.drop or ()), *dropped]
    return Suggestions(guesses, shown(others), person, shown(flags))


def _named_alike(flags: list[str], columns: Columns) -> list[str]:
    """Such as `label_cat` and `label_dog`, or `y1` and `y2`."""
    found = [name for name in flags if not _OF_SEVERAL_LABELS.isdisjoint(words_of(name)[:1])]
    return found if 1 < len(found) < len(columns) and _overlap(found, columns) else []


def _last_ones(flags: list[str], columns: Columns) -> list[str]:
    found = list(takewhile(flags.__contains__, reversed(columns)))[::-1]
    return found if _LEAST_UNNAMED <= len(found) < len(columns) and _overlap(found, columns) else []


def _overlap(flags: list[str], columns: Columns) -> bool:
    """Whether a row has two of them. If none has, they encode one category."""
    texts = [joined(list(map(Text.of, columns[name]))) for name in flags]
    if len(set(map(len, texts))) > 1:  # some files lack a column
        return False
    said = [text.spread([value_key(v) in _YES for v in text.values], False) for text in texts]
    return bool((np.sum(said, axis=0) > 1).any())


def person_column(tables: Sequence[Table], names: list[str]) -> str | None:
    """A column with many values that repeat, by its name or else by the other columns."""

    def is_named_so(name: str) -> bool:
        return re.sub("(id|no|nr|nbr|number|code|key)$", "", name_key(name)) in _PERSONS

    likely = [*filter(is_named_so, names), *filter(is_named_as_identifier, names)]
    for name in likely:
        parts = [Text.of(t.columns[name][:_ROWS]) for t in tables if name in t.columns]
        parts = [read_words(part, set(map(value_key, MISSING))) for part in parts]
        counts = np.concatenate([part.counts() for part in parts])
        least = 2 if is_named_so(name) else limits.CATEGORIES
        if np.count_nonzero(joined(parts).counts()) > least and counts.max() > 1:
            return name
    return _key_of_others(tables[0], names)


def _key_of_others(table: Table, names: list[str]) -> str | None:
    """The whole numbers or words that fix other columns, as a person fixes their sex and year of
    birth. Of several, such as a household and its members, the one with the most values.
    """
    names = [name for name in names if name in table.columns][:_KEY_COLUMNS]
    cells = {name: table.columns[name][:_KEY_ROWS] for name in names}
    codes = {n: pd.factorize(c.codes if isinstance(c, Text) else c)[0] for n, c in cells.items()}
    # A column that nearly always has one value is fixed by any other, by chance.
    varied = {n: c for n, c in codes.items() if np.bincount(c + 1).max() < 0.9 * len(c)}
    for name in sorted(varied, key=lambda name: -varied[name].max()):
        own, key = cells[name], varied[name]
        is_whole = isinstance(own, Text) or (own % 1 == 0).all()
        if is_whole and limits.CATEGORIES < key.max() + 1 <= len(key) / 1.5:
            _, firsts, groups = np.unique(key, return_index=True, return_inverse=True)
            fixed = (c for c in varied.values() if (c == c[firsts[groups]]).all())
            if sum(c.max() < key.max() / 2 for c in fixed) >= 2:  # not the key in other words
                return name
    return None


def _client(table: Table, names: list[str]) -> str | None:
    for name in filter(table.columns.__contains__, names):
        is_named_so = name_key(name).removesuffix("id").removesuffix("name") in _CLIENTS
        if is_named_so and 2 <= len(Text.of(table.columns[name]).values) <= len(table) / 3:
            return name
    return None


def _usable(
    tables: Sequence[Table], names: list[str], settings: TableSettings
) -> tuple[Columns, list[str]]:
    """The columns that a run would not leave out, and the codes that it would read as numbers."""
    columns, codes = {}, []
    for name in names:
        parts = [table.columns[name][:_ROWS] for table in tables if name in table.columns]
        if not is_identifier(name, kind := infer_kind(parts, settings), parts):
            columns[name] = parts
            codes += [name] * (kind == "number" and is_code(name, parts))
    return columns, codes


def _labels(columns: Columns, settings: TableSettings) -> tuple[list[str], list[str]]:
    """Those that could be predicted, the likeliest first, and those that hold a yes or a no."""
    blanks = set(map(value_key, (*MISSING, *(settings.missing or ()))))
    scores: dict[str, float] = {}
    flags = []
    for name, parts in columns.items():
        # Numbers are slow to spell, so few are. A column of many values is neither flag nor class.
        is_text = any(isinstance(part, Text) for part in parts)
        if not is_text and len(np.unique(numbers := joined(parts))) > limits.CLASSES:
            filled, values, kind = np.mean(~np.isnan(numbers)), None, "number"
        else:
            cells = read_words(joined(list(map(Text.of, parts))), blanks)
            filled, kind = np.mean(cells.codes >= 0), infer_kind(parts, settings)
            values = {value_key(cells.values[code]) for code in np.flatnonzero(cells.counts())}
            if len(values) < 2 or (kind != "number" and len(values) > limits.CLASSES):
                continue
        if kind != "date" and filled > 0.5:
            by_word = _OUTCOME_WORD * (not _OUTCOME_WORDS.isdisjoint(words_of(name)))
            by_cells = _YES_OR_NO * (values in _ANSWERS) + _GAPS * (filled < 1)
            scores[name] = _NAMES.get(name_key(name), by_word) + by_cells
            flags += [name] * (values in _ANSWERS)
    if order := list(scores):
        scores[order[0]] += _FIRST
        scores[order[-1]] += _LAST
    return sorted(order, key=scores.__getitem__)[::-1], flags  # of equals, the later is likelier
