"""Telling from a path which kind of data it holds, and for which split."""

import glob
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsim.data import images
from fedsim.data.arrays import read_npy_files, read_npz
from fedsim.data.description import report_left_out
from fedsim.data.leaf import read_leaf
from fedsim.data.parts import SPLIT_NAMES, Part, assemble, in_natural_order
from fedsim.data.source import Source
from fedsim.errors import InputError, describe

_READERS: dict[str, Callable[[Path], list[Part]]] = {".json": read_leaf, ".npz": read_npz}
_KINDS = (
    "Name a table, LEAF's JSON, an NPZ file, or a folder of those, of NPY files, of IDX files, or "
    "of images in a folder for each class."
)


def load_files(
    source: str,
    *,
    test: str | None = None,
    validation: str | None = None,
    num_classes: int | None = None,
    image_size: int | None = None,
) -> Source:
    parts = _read(source, "data.source")
    if all(part.split != "train" for part in parts):
        raise InputError(f"data.source: {source} has no rows to train on. Name it in data.test.")
    for split, path in {"validation": validation, "test": test}.items():
        if path and any(part.split == split for part in parts):
            raise InputError(f"data.{split}: the source has a {split} set already. Remove one.")
        if path:
            parts += _as_split(_read(path, f"data.{split}"), split, path)
    return assemble(images.with_one_form(parts, image_size), num_classes)


def _read(name: str, key: str) -> list[Part]:
    path = Path(name)
    try:
        if path.is_dir():
            return _read_folder(path, key)
        if path.exists():
            return _read_files([path], key)
        if matches := in_natural_order(glob.glob(name)):  # noqa: PTH207 (the pattern is absolute)
            return _read_files(list(map(Path, matches)), key)
    except OSError as error:
        raise InputError(f"{key}: {name} cannot be read ({describe(error)}).") from error
    raise InputError(f"{key}: there is no file or folder {name}.")


def _read_folder(folder: Path, key: str) -> list[Part]:
    entries = [folder / name for name in in_natural_order(p.name for p in folder.iterdir())]
    splits = {path: SPLIT_NAMES[n] for path in entries if (n := path.name.lower()) in SPLIT_NAMES}
    # Beside other folders and with no held-out one, "train" is a class: the vehicle.
    is_class = len(splits) == 1 and any(map(images.is_image, next(iter(splits)).glob("*")))
    if "train" in splits.values() and not is_class:
        report_left_out(folder, [path for path in entries if path not in splits])
        return [p for path, s in splits.items() for p in _as_split(_read(str(path), key), s, path)]
    if images.holds_images(folder):
        return images.read_images(folder)
    for suffix in ".npy", ".npz", ".json":
        if files := [p for p in entries if p.suffix.lower() == suffix and not images.is_hidden(p)]:
            report_left_out(folder, sorted(set(entries).difference(files)))
            return read_npy_files(folder, files) if suffix == ".npy" else _read_files(files, key)
    cause = "images with no folders to give their classes"
    found = cause if any(map(images.is_image, entries)) else "nothing that can be read"
    raise InputError(f"{key}: {folder} holds {found}. {_KINDS}")


def _read_files(paths: Sequence[Path], key: str) -> list[Part]:
    """Of several files, one that names no clients is a client, or a split if it is named so."""
    parts = []
    for path in paths:
        if (reader := _READERS.get(path.suffix.lower())) is None:
            raise InputError(f"{key}: {path} is not a kind of file that can be read. {_KINDS}")
        own = reader(path)
        if len(paths) > 1 and (split := SPLIT_NAMES.get(path.stem.lower())):
            own = own if split == "train" else _as_split(own, split, path)
        elif len(paths) > 1:
            own = [p if p.clients else _owned_by(path.stem, p) for p in own]
        parts += own
    return parts


def _owned_by(client: str, part: Part) -> Part:
    return replace(part, clients=[client], owners=np.zeros(len(part.y), dtype=np.int64))


def _as_split(parts: Sequence[Part], split: str, path: Path | str) -> list[Part]:
    if len(found := {part.split for part in parts}) > 1:
        raise InputError(
            f"{path} should be the {split} set alone, but holds {' and '.join(sorted(found))}. "
            "Store them apart, or name it in data.source."
        )
    return [replace(part, split=split) for part in parts]
