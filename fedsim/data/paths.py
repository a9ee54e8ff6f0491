"""Which files a source names, and what their names say: a format, a split, or a client."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from fedsim.errors import listed

logger = logging.getLogger(__name__)

SPLITS = ("train", "validation", "test")  # in a source's order
SPLIT_NAMES = {name: name for name in SPLITS} | {"val": "validation", "valid": "validation"}
TABLE_SUFFIXES = {
    *(".csv", ".tsv", ".tab", ".data"),
    *(".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".pq"),
}


def entries(source: str | Path) -> list[Path]:
    """What a folder holds or a glob matches, in natural order, without what is hidden."""
    if Path(source).is_dir():
        patterns = [f"{glob.escape(str(source))}/*"]
    else:  # brackets may be a pattern, or part of a folder's name
        patterns = [str(source), str(source).replace("[", "[[]")]
    matches = (glob.glob(pattern, recursive=True) for pattern in patterns)  # noqa: PTH207
    names = sorted(next(filter(None, matches), []), key=natural_order)
    return [path for path in map(Path, names) if not is_hidden(path)]


def is_hidden(path: Path) -> bool:
    """Excel leaves a lock file beside an open workbook, and macOS a folder in an archive."""
    return path.name.startswith((".", "~$", "__MACOSX"))


def is_table_file(path: Path) -> bool:
    return suffix_of(path) in TABLE_SUFFIXES


def suffix_of(path: Path) -> str:
    """In lower case, and before any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def natural_order(name: str) -> tuple[str, str]:
    """A key that sorts "site 9" before "site 10"."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name), name


def split_of(path: Path) -> str | None:
    """The split that a file or folder is named after."""
    return SPLIT_NAMES.get((path.name if path.is_dir() else _stem(path)).lower())


def client_names(files: Sequence[Path]) -> list[str]:
    """The files' names, or as much more of their paths as tells them apart."""
    root = os.path.commonpath([file.parent for file in files])
    paths = [file.relative_to(root) for file in files]
    for names in (list(map(_stem, files)), [path.parent.as_posix() for path in paths]):
        if len(set(names)) == len(files):
            return names
    return [path.as_posix() for path in paths]


def report_left_out(folder: Path, paths: Sequence[Path]) -> None:
    if paths:
        names = listed(str(path.relative_to(folder)) for path in paths)
        logger.warning("Left out of %s, as not part of the data: %s.", folder, names)


def _stem(file: Path) -> str:
    return Path(file.name.removesuffix(".gz")).stem
