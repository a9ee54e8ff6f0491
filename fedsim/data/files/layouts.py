"""Telling from a path which kind of data it holds, and for which split."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from fedsim.data.checks import MAX_CLASSES
from fedsim.data.federation import Target
from fedsim.data.files import images, masks
from fedsim.data.files.arrays import check_npz_sizes, read_npy_files, read_npz
from fedsim.data.files.leaf import read_leaf
from fedsim.data.files.parts import Part, assemble
from fedsim.data.paths import (
    SPLITS,
    client_names,
    entries,
    is_hidden,
    is_table_file,
    natural_order,
    report_left_out,
    split_of,
)
from fedsim.data.source import Source
from fedsim.errors import InputError, describe

logger = logging.getLogger(__name__)

_READERS: dict[str, Callable[[Path], list[Part]]] = {".json": read_leaf, ".npz": read_npz}
_KINDS = (
    "Name a table, LEAF's JSON, an NPZ file, or a folder of those, of NPY files, of IDX files, or "
    "of images in a folder for each class, or in a folder images beside a folder masks."
)


def load_files(
    source: str,
    *,
    test: str | None = None,
    validation: str | None = None,
    num_classes: int | None = None,
    classes: Sequence[str] | None = None,
    image_size: int | None = None,
    mask_values: Sequence[int] | None = None,
    ignore_values: Sequence[int] | None = None,
) -> Source:
    parts = _read(source, "data.source")
    if all(part.split != "train" for part in parts):
        raise InputError(f"data.source: {source} has no rows to train on. Name it in data.test.")
    for split, path in {"validation": validation, "test": test}.items():
        if path and any(part.split == split for part in parts):
            raise InputError(f"data.{split}: the source has a {split} set already. Remove one.")
        if path:
            parts += _as_split(_read(path, f"data.{split}"), split, path)
    parts = images.with_one_form(parts, image_size)
    parts = masks.with_labels(parts, image_size, num_classes, mask_values, ignore_values)
    return assemble(parts, num_classes, classes)


def load_scored_files(
    name: str,
    target: Target,
    shape: Sequence[int],
    image_size: int | None,
    ignore_values: Sequence[int] | None,
) -> Source:
    """Labelled rows for a trained model: with its classes, and images in the form of its inputs."""
    parts = _read(name, "DATA")
    if tests := [part for part in parts if part.split == "test"]:
        if len(tests) < len(parts):
            logger.info("%s has a test set, so only that is scored.", name)
        parts = tests
    parts = [replace(part, split="train", clients=None, weights=None) for part in parts]
    if isinstance(parts[0].x, images.ImageFiles):
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise InputError(f"{name} holds images, but the model's inputs are {tuple(shape)}.")
        form = {"form": tuple(shape), "is_resized": bool(image_size)}
        parts = [replace(part, x=replace(cast(Any, part.x), **form)) for part in parts]
    if pairs := parts[0].pairs:
        if target.kind not in ("pixels", "image"):
            raise InputError(f"{name} holds masks or targets, but the model predicts neither.")
        values = list(map(int, target.classes)) or None
        count = target.outputs if pairs.are_masks and not values else None
        return assemble(masks.with_labels(parts, image_size, count, values, ignore_values))
    if (y := parts[0].y).dtype.kind == "U":
        return assemble(parts, None, target.classes)
    if parts[0].classes:  # LEAF's alphabet
        return assemble(parts)
    # With a number of classes, rows that happen to have one label each do not pass for one-hot.
    return assemble(parts, MAX_CLASSES if y.dtype.kind != "f" and y[0].size > 1 else None)


def _read(name: str, key: str) -> list[Part]:
    path = Path(name)
    try:
        if path.is_dir():
            return _read_folder(path, key)
        if path.exists():
            return _read_files([path], key)
        if matches := entries(name):
            return _read_files(matches, key)
    except OSError as error:
        raise InputError(f"{key}: {name} cannot be read ({describe(error)}).") from error
    raise InputError(f"{key}: there is no file or folder {name}.")


def _read_folder(folder: Path, key: str) -> list[Part]:
    found = sorted(folder.iterdir(), key=lambda path: natural_order(path.name))
    splits = {path: split for path in found if path.is_dir() and (split := split_of(path))}
    # Beside other folders and with no held-out one, "train" is a class: the vehicle.
    is_class = len(splits) == 1 and any(map(images.is_image, next(iter(splits)).glob("*")))
    if "train" in splits.values() and not is_class:
        report_left_out(folder, [path for path in found if path not in splits])
        return [p for path, s in splits.items() for p in _as_split(_read(str(path), key), s, path)]
    if masks.holds_pairs(folder):
        return masks.read_pairs(folder)
    table = next((path for path in found if is_table_file(path) and not is_hidden(path)), None)
    if images.holds_images(folder):
        parts = images.read_images(folder)
        if table and key == "data.source" and len(np.unique(parts[0].y)) == 1:
            raise InputError(f"{key}: {folder} holds images of one class. {_beside(table)}")
        return parts
    for suffix in ".npy", ".npz", ".json":
        if files := [p for p in found if p.suffix.lower() == suffix and not is_hidden(p)]:
            report_left_out(folder, sorted(set(found).difference(files)))
            return read_npy_files(folder, files) if suffix == ".npy" else _read_files(files, key)
    if any(map(images.is_image, found)):
        cure = _beside(table) if table else _KINDS
        raise InputError(
            f"{key}: {folder} holds images with no folders to give their classes. {cure}"
        )
    raise InputError(f"{key}: {folder} holds nothing that can be read. {_KINDS}")


def _beside(table: Path) -> str:
    return (
        f"Their labels are not read from {table.name}: put them in a folder for each class. To "
        f"train on the tables instead, name {table.with_name('*' + table.suffix)}."
    )


def _read_files(paths: Sequence[Path], key: str) -> list[Part]:
    """Of several files, one that names no clients is a client, or a split if it is named so."""
    check_npz_sizes([path for path in paths if path.suffix.lower() == ".npz"])
    if len(paths) == 1:
        return _read_file(paths[0], key)
    parts = []
    for split in SPLITS:
        files = [path for path in paths if (split_of(path) or "train") == split]
        for file, client in zip(files, client_names(files) if files else (), strict=True):
            own = _read_file(file, key)
            if len(files) > 1 or not split_of(file):
                own = [part if part.clients else _owned_by(client, part) for part in own]
            parts += own if split == "train" else _as_split(own, split, file)
    return parts


def _read_file(path: Path, key: str) -> list[Part]:
    if (reader := _READERS.get(path.suffix.lower())) is None:
        raise InputError(f"{key}: {path} is not a kind of file that can be read. {_KINDS}")
    return reader(path)


def _owned_by(client: str, part: Part) -> Part:
    return replace(part, clients=[client], owners=np.zeros(len(part.y), dtype=np.int64))


def _as_split(parts: Sequence[Part], split: str, path: Path | str) -> list[Part]:
    if len(found := {part.split for part in parts}) > 1:
        raise InputError(
            f"{path} should be the {split} set alone, but holds {' and '.join(sorted(found))}. "
            "Store them apart, or name it in data.source."
        )
    return [replace(part, split=split) for part in parts]
