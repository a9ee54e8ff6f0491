"""The summary of its tables that a run prints."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fedsim.data.federation import Indices, Target
from fedsim.data.tables.categories import spellings, value_key
from fedsim.data.tables.codes import is_code
from fedsim.data.tables.schema import Schema
from fedsim.data.tables.table import Notes, Table, Text, joined
from fedsim.errors import counted, listed, quoted

logger = logging.getLogger(__name__)

_SPELL_ALIKE = "If they mean the same, spell them alike."


def log_files(sets: Mapping[str, Sequence[Table]], clients: Sequence[str] | None) -> None:
    for key, tables in sets.items():
        rows = counted(sum(map(len, tables)), "row" if key == "source" else f"{key} row")
        files = tables[0].path.name if len(tables) == 1 else counted(len(tables), "file")
        bare = sum(not table.has_header for table in tables)
        header = f", {'' if bare == len(tables) else f'{bare:,} '}with no header" if bare else ""
        logger.info("Read %s from %s%s.", rows, files, header)
    if clients:
        logger.info("Clients: %s.", listed(clients))


def log_columns(schema: Schema, left_out: Mapping[str, str], is_supplied: bool) -> None:
    kinds: dict[str, list[str]] = {}
    for label in schema.labels:
        if len(classes := label.target.classes) == 2:
            kind = f"{quoted(classes[1])} (positive) or {quoted(classes[0])}"
        else:
            kind = f"{len(classes):,} classes, {listed(classes)}" if classes else "a number"
        kinds.setdefault(kind, []).append(label.name)
    for kind, names in kinds.items():
        logger.info("Label%s %s: %s.", "s" * (len(names) > 1), listed(names, 20), kind)
    groups = {
        "Numbers": [f.name for f in schema.features if f.type == "number"],
        "Categories": [f.name for f in schema.features if f.type == "category"],
        "Dates": [f.name for f in schema.features if f.type == "date"],
        "With missing values, filled in": [f.name for f in schema.features if f.flag_missing],
    }
    for name, reason in left_out.items():
        groups.setdefault(f"Columns left out ({reason})", []).append(name)
    for heading, names in groups.items():
        if names:
            logger.info("%s: %s.", heading, listed(names, 20))
    inputs = counted(sum(feature.width for feature in schema.features), "input")
    origin = "from the schema" if is_supplied else "learnt from the training rows"
    logger.info("That makes %s, with scaling and categories %s.", inputs, origin)


def log_codes(tables: Sequence[Table], numbers: Sequence[str]) -> None:
    """`numbers` are the columns that were taken for quantities."""
    if codes := [name for name in numbers if is_code(name, [t.columns[name] for t in tables])]:
        logger.warning(
            "Read as quantities, though they look like identifiers or codes: %s. List each in "
            'data.drop, or in data.types as a "category" or a "number".',
            listed(codes, 20),
        )


def log_untrained(target: Target, y: np.ndarray, train: Indices) -> None:
    if target.kind == "labels":
        unseen = np.flatnonzero(y.any(axis=0) & ~y[train].any(axis=0))
    else:
        unseen = np.setdiff1d(np.unique(y), np.unique(y[train])) if target.classes else y[:0]
    if len(unseen):
        logger.warning(
            "All rows of %s are held out, so training never sees that label.",
            listed(target.classes[at] for at in unseen),
        )


def note_spellings(tables: Sequence[Table], names: Sequence[str | None], notes: Notes) -> None:
    """Tell of spellings that were merged, and of a file whose own share nothing with the rest."""
    for name in filter(None, names):
        parts = [table.columns[name] for table in tables]
        if not isinstance(parts[0], Text):
            continue
        groups = spellings(joined(parts))
        keys = {value_key(group[0]): group[0] for group in groups}
        for key in keys:
            if key.endswith(".") and key[:-1] in keys:
                what = f"Values of {quoted(name)} that differ by a full stop, kept apart"
                notes.add(what, listed([keys[key[:-1]], keys[key]]), cure=_SPELL_ALIKE)
        if merged := [group for group in groups if len(group) > 1]:
            what = f"Values of {quoted(name)} with several spellings, taken as one"
            notes.add(what, listed(merged[0]), len(merged))
        found = [{value_key(group[0]) for group in spellings(Text.of(part))} for part in parts]
        files = Counter(key for own in found for key in own)
        for table, own in zip(tables, found, strict=True):
            if 1 < len(own) < len(files) and all(files[key] == 1 for key in own):
                what = f"Files that share no value of {quoted(name)} with the others"
                notes.add(what, f"{table.path} ({listed(sorted(own))})", cure=_SPELL_ALIKE)
