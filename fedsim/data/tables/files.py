"""Whether a source is tables, and which of its files are the clients' or are held out."""

import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fedsim.data.files.images import is_image
from fedsim.data.paths import (
    TABLE_SUFFIXES,
    entries,
    is_table_file,
    report_left_out,
    split_of,
    suffix_of,
)
from fedsim.data.tables.sizes import check_sizes
from fedsim.errors import InputError, listed, suggestion

logger = logging.getLogger(__name__)

# Beside other tables, these are more often notes.
_VAGUE_SUFFIXES = {".txt", ".dat"}
_LEAF_KEYS = re.compile(rb'"users"\s*:\s*\[|"user_data"\s*:')
_IMAGE_DEPTH = 4  # split/client/class/image


def is_table(source: str) -> bool:
    """A table beside other data describes it. A few images beside tables are their figures."""
    path = Path(source)
    if not path.is_absolute():  # a built-in name
        return False
    if not path.is_dir() and suffix_of(path) in TABLE_SUFFIXES | _VAGUE_SUFFIXES:
        return True
    found = entries(source)
    below = [file for folder in found if folder.is_dir() for file in entries(folder)]
    has_others = any(entry.is_dir() or entry.suffix == ".json" for entry in found)
    suffixes = TABLE_SUFFIXES if has_others else TABLE_SUFFIXES | _VAGUE_SUFFIXES
    tables = sum(suffix_of(entry) in suffixes for entry in (*found, *below))
    in_splits = (file for file in below if split_of(file.parent))
    if not tables or any(map(_is_other_data, (*found, *in_splits))):
        return False
    return len(list(islice(_images(found, _IMAGE_DEPTH), tables + 1))) <= tables


def find_sets(source: str, validation: str | None, test: str | None) -> dict[str, list[Path]]:
    """The clients' files under "source", and then any held out by a key or by their names."""
    given = {"validation": validation, "test": test}
    named = {key: find_files(place, f"data.{key}") for key, place in given.items() if place}
    claimed = {file for files in named.values() for file in files}
    sets: dict[str, list[Path]] = {"source": [], "validation": [], "test": []}
    for file, split in _splits(source).items():
        if file not in claimed:
            sets[split if split in given else "source"].append(file)
    for key in named:
        if sets[key]:
            raise InputError(
                f"data.{key}: the source has a {key} set already, {sets[key][0]}. Remove one."
            )
    if not sets["source"]:
        raise InputError("data.source: its files are all held out, so none is left to train on.")
    return {key: files for key, files in (sets | named).items() if files}


def find_files(source: str, key: str) -> list[Path]:
    path = Path(source)
    if path.is_file():
        files = [path]
    else:
        found = [entry for entry in entries(source) if entry.is_file()]
        files = [file for file in found if is_table_file(file)]
        if not files or suffix_of(path) in _VAGUE_SUFFIXES:
            files = [file for file in found if suffix_of(file) in _VAGUE_SUFFIXES]
        if not files:
            raise InputError(f"{key}: {_absence(path)}")
        if others := [file.name for file in found if file not in files]:
            logger.info("%s: not read as tables: %s.", path, listed(others))
    check_sizes(source, files)
    return files


def _splits(source: str) -> dict[Path, str]:
    """Each of the source's files, and the split that its name or its folder's says."""
    found = entries(source) if Path(source).is_dir() else []
    folders = {path: split for path in found if path.is_dir() and (split := split_of(path))}
    training = (file for path in folders if folders[path] == "train" for file in entries(path))
    if any(map(is_table_file, training)):
        report_left_out(Path(source), [path for path in found if path not in folders])
        return {f: s for path, s in folders.items() for f in find_files(str(path), "data.source")}
    files = find_files(source, "data.source")
    return {file: (len(files) > 1 and split_of(file)) or "train" for file in files}


def _is_other_data(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return path.suffix.lower() in (".npy", ".npz") or "ubyte" in path.name
    try:
        with path.open("rb") as file:
            return bool(_LEAF_KEYS.search(file.read(2**20)))
    except OSError:
        return False


def _images(paths: list[Path], depth: int) -> Iterator[Path]:
    for path in paths:
        if is_image(path):
            yield path
        elif depth > 1 and path.is_dir():
            yield from _images(entries(path), depth - 1)


def _absence(path: Path) -> str:
    if path.is_dir():
        return f"{path} itself holds no table. Name them by a glob, such as {path}/*/*.csv."
    if any(mark in str(path) for mark in "*?"):
        return f"no table matches {path}."
    tables = [file.name for file in entries(path.parent) if is_table_file(file)]
    return (
        f"there is no file {path}. {suggestion(path.name, tables[:20]) if tables else ''}".strip()
    )
