"""Which files a source names: one, those in a folder, or those that match a pattern."""

import glob
import logging
import os
import re
from pathlib import Path

from fedsim.data.images import holds_images
from fedsim.data.parts import SPLIT_NAMES
from fedsim.data.tables import limits
from fedsim.errors import InputError, suggestion

logger = logging.getLogger(__name__)

_SUFFIXES = {".csv", ".tsv", ".tab", ".data", ".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".pq"}
# Beside other tables, these are more often notes.
_VAGUE_SUFFIXES = {".txt", ".dat"}


def is_table(source: str) -> bool:
    path = Path(source)
    if not path.is_absolute():  # a built-in name
        return False
    if not path.is_dir() and _suffix(path) in _SUFFIXES | _VAGUE_SUFFIXES:
        return True
    found = _entries(source)
    if any(entry.suffix.lower() in (".npy", ".npz") or "ubyte" in entry.name for entry in found):
        return False
    if path.is_dir() and holds_images(path):
        return False
    below = [file for entry in found if entry.is_dir() for file in _entries(str(entry))]
    has_others = any(entry.is_dir() or entry.suffix == ".json" for entry in found)
    suffixes = _SUFFIXES if has_others else _SUFFIXES | _VAGUE_SUFFIXES
    return any(_suffix(entry) in suffixes for entry in (*found, *below))


def find_sets(source: str, validation: str | None, test: str | None) -> dict[str, list[Path]]:
    """The clients' files under "source", and then any held out by a key or by their names."""
    files = find_files(source, "data.source")
    sets = {}
    for key, place in {"validation": validation, "test": test}.items():
        named_so = [file for file in files if SPLIT_NAMES.get(file.stem.lower()) == key]
        if place or (named_so and len(files) > 1):
            sets[key] = find_files(place, f"data.{key}") if place else named_so
    own = [file for file in files if not any(file in held_out for held_out in sets.values())]
    if not own:
        raise InputError("data.source: its files are all held out, so none is left to train on.")
    return {"source": own, **sets}


def find_files(source: str, key: str) -> list[Path]:
    path = Path(source)
    if path.is_file():
        files = [path]
    else:
        found = [entry for entry in _entries(source) if entry.is_file()]
        files = [file for file in found if _suffix(file) in _SUFFIXES]
        if not files or _suffix(path) in _VAGUE_SUFFIXES:
            files = [file for file in found if _suffix(file) in _VAGUE_SUFFIXES]
        if not files:
            raise InputError(f"{key}: {_absence(path)}")
        if others := [file.name for file in found if file not in files]:
            logger.info("%s: not read as tables: %s.", path, ", ".join(others[:10]))
    limits.check(source, sum(file.stat().st_size for file in files), limits.FILE_BYTES, "bytes")
    return files


def client_names(files: list[Path]) -> list[str]:
    """The files' names, or as much more of their paths as tells them apart."""
    root = os.path.commonpath([file.parent for file in files])
    paths = [file.relative_to(root) for file in files]
    stems = [Path(file.name.removesuffix(".gz")).stem for file in files]
    folders = [path.parent.as_posix() for path in paths]
    for names in (stems, folders):
        if len(set(names)) == len(files):
            return names
    return [path.as_posix() for path in paths]


def natural_order(text: str) -> list[str | tuple[int, str]]:
    """Sorts "site 2" before "site 10"."""
    parts = re.split(r"([0-9]+)", text)
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else p for i, p in enumerate(parts)]


def _entries(source: str) -> list[Path]:
    if Path(source).is_dir():
        patterns = [f"{glob.escape(source)}/*"]
    else:  # brackets may be a pattern, or part of a folder's name
        patterns = [source, source.replace("[", "[[]")]
    matches = (glob.glob(pattern, recursive=True) for pattern in patterns)  # noqa: PTH207
    names = sorted(next(filter(None, matches), []), key=lambda name: (natural_order(name), name))
    # Excel leaves a lock file beside an open workbook.
    return [path for path in map(Path, names) if not path.name.startswith("~$")]


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _absence(path: Path) -> str:
    if path.is_dir():
        return f"{path} itself holds no table. Name them by a glob, such as {path}/*/*.csv."
    if any(mark in str(path) for mark in "*?"):
        return f"no table matches {path}."
    tables = [file.name for file in _entries(str(path.parent)) if _suffix(file) in _SUFFIXES]
    return (
        f"there is no file {path}. {suggestion(path.name, tables[:20]) if tables else ''}".strip()
    )
