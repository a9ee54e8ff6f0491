"""A folder of images beside a folder of their masks, or of the images to predict from them."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsim import limits
from fedsim.data import checks
from fedsim.data.checks import BadRow, naming_rows
from fedsim.data.examples import IGNORED
from fedsim.data.federation import Target
from fedsim.data.files.images import ImageFiles, is_image, opened, with_one_form
from fedsim.data.files.parts import Part
from fedsim.data.paths import SPLIT_NAMES, SPLITS, entries, report_left_out
from fedsim.errors import InputError, counted

logger = logging.getLogger(__name__)

# What a folder holds, by its name in lower case.
_ROLES = {
    **dict.fromkeys(("images", "image", "imgs", "img", "inputs", "jpegimages"), "image"),
    **dict.fromkeys(("masks", "mask", "labels", "annotations", "segmentationclass"), "mask"),
    **dict.fromkeys(("targets", "target"), "target"),
}
_SPLITS = SPLIT_NAMES | {"training": "train", "testing": "test"}
_ENDING = re.compile(r"(?i)[ _.-](mask|label|seg|segmentation|gt|target)$")
_DEPTH = 3  # folders, for a split, a client and a role in any order
_FEW = 32  # Below this, a gap among a mask's values is more likely a rare class.
_VALUES = 2**16
_BLUR = 32  # how far JPEG may move black or white, away from an edge


class UnnumberedMasks(InputError):
    """Their values are shades that were picked to be seen, and not the numbers of classes."""

    values: list[int]


@dataclass(frozen=True)
class Pairs:
    """In place of a part's labels, until the images' size is settled."""

    paths: list[Path]
    are_masks: bool


@dataclass
class _Seen:
    """In the masks that have been read so far."""

    first_with: dict[int, Path] = field(default_factory=dict)  # each value
    shades: set[int] = field(default_factory=set)  # the values in files of more than one bit
    colours: dict[int, tuple[list[int], Path]] = field(default_factory=dict)  # in the palettes


def holds_pairs(folder: Path, depth: int = _DEPTH - 1) -> bool:
    folders = [path for path in entries(folder) if path.is_dir()]
    roles = {_role(path.name) for path in folders if _role(path.name) and _has_images(path)}
    if "image" in roles and len(roles) > 1:
        return True
    return depth > 0 and any(holds_pairs(path, depth - 1) for path in folders)


def without_labels(folder: Path, files: list[Path]) -> list[Path]:
    """Those of a folder's files that are no masks or targets."""
    if not holds_pairs(folder):
        return files
    return [file for file in files if "image" in map(_role, file.relative_to(folder).parts[:-1])]


def read_pairs(folder: Path) -> list[Part]:
    """The folders above or below those two name a split or a client."""
    found: dict[str, dict[tuple[str, str, str], Path]] = {role: {} for role in _ROLES.values()}
    others = []
    for path in _files(folder, _DEPTH):
        names = list(path.relative_to(folder).parts[:-1])
        if not (is_image(path) and (own := next(filter(_role, names), None))):
            others.append(path)
            continue
        names.remove(own)
        split = next((name for name in names if name.lower() in _SPLITS), "train")
        client = "/".join(name for name in names if name != split)
        key = _SPLITS[split.lower()], client, _ENDING.sub("", path.stem)
        if (twin := found[_role(own)].setdefault(key, path)) != path:
            raise InputError(f"{twin} and {path} have one name, so neither can be paired.")
    if found["mask"] and found["target"]:
        raise InputError(f"{folder} has both masks and targets. Keep only those to predict.")
    images, labels = found["image"], found["mask"] or found["target"]
    what = "mask" if found["mask"] else "target"
    if not (keys := [key for key in images if key in labels]):
        raise InputError(
            f"{folder}: no image has a {what} of the same name, such as a.jpg and a.png. Rename "
            "the files so that they match."
        )
    report_left_out(folder, others)
    for kind, files, lack in ("Images", images, what), (f"{what.title()}s", labels, "image"):
        if alone := [path for key, path in files.items() if key not in images or key not in labels]:
            count = f"{len(alone):,}"
            logger.warning("%s with no %s, left out: %s, such as %s.", kind, lack, count, alone[0])

    parts = []
    for split in SPLITS:
        if chosen := [key for key in keys if key[0] == split]:
            pairs = Pairs([labels[key] for key in chosen], are_masks=what == "mask")
            paths, clients = [images[key] for key in chosen], [key[1] for key in chosen]
            parts.append(_part(split, folder, paths, pairs, clients))
    return parts


def _part(split: str, folder: Path, paths: list[Path], pairs: Pairs, clients: list[str]) -> Part:
    y = np.zeros(len(paths), dtype=np.int64)
    part = Part(split, str(folder), ImageFiles(paths), y, lambda row: str(paths[row]), pairs=pairs)
    if not any(clients):
        return part
    if not all(clients):
        raise InputError(
            f"{paths[clients.index('')]} lies in no client's folder, but other images do. Keep "
            "all images at one depth."
        )
    numbers = {name: number for number, name in enumerate(dict.fromkeys(clients))}
    return replace(part, clients=list(numbers), owners=np.array([numbers[c] for c in clients]))


def with_labels(
    parts: Sequence[Part],
    size: int | None,
    num_classes: int | None,
    values: Sequence[int] | None,
    ignored: Sequence[int] | None,
) -> list[Part]:
    """Read the masks or targets. `parts` have been through `with_one_form`."""
    kinds = {part.pairs and part.pairs.are_masks: part.name for part in parts}
    if len(kinds) > 1:
        first, second, *_ = kinds.values()
        raise InputError(f"{first} and {second} have labels of different kinds. Store them alike.")
    if True in kinds:
        return _with_masks(parts, num_classes, values, ignored)
    for key, value in {"mask_values": values, "ignore_values": ignored}.items():
        if value is not None:
            raise InputError(f"data.{key}: it applies only to folders of masks. Remove it.")
    if None in kinds:
        return list(parts)
    if num_classes:
        raise InputError(
            "data.num_classes: targets are images to predict. If they are masks, name their "
            'folder "masks".'
        )
    return _with_targets(parts, size)


def _with_targets(parts: Sequence[Part], size: int | None) -> list[Part]:
    found = []
    targets = with_one_form([replace(p, x=ImageFiles(p.pairs.paths)) for p in parts], size)
    for part, own in zip(parts, targets, strict=True):
        _require_room(part, int(np.prod(own.x.shape)))
        with naming_rows(list(map(str, part.pairs.paths)).__getitem__):
            y = own.x[np.arange(len(part.y))]
        target, inferred = Target("image", y[0].size), (*part.inferred, *own.inferred)
        found.append(replace(part, y=y, target=target, inferred=inferred))
    return found


def _with_masks(
    parts: Sequence[Part],
    num_classes: int | None,
    values: Sequence[int] | None,
    ignored: Sequence[int] | None,
) -> list[Part]:
    if values and num_classes:
        raise InputError("data.num_classes: data.mask_values lists the classes. Remove one.")
    counts = Counter([*(values or ()), *set(ignored or ())])
    if twice := [value for value, count in counts.items() if count > 1]:
        raise InputError(
            f"data.mask_values: {twice[0]} is there twice, or in data.ignore_values. Remove one."
        )
    white = 255 if values and 255 in values and 1 not in values else 1
    seen = _Seen()
    masks, first_with = [_read_masks(part, white, seen) for part in parts], seen.first_with
    if ignored is None:
        is_class = checks.VOID in (values or range(num_classes or max(first_with)))
        if not (values or is_class) and seen.shades - {0} == {checks.VOID}:
            raise _unnumbered([0, checks.VOID])
        ignored = [] if is_class else [checks.VOID]
    present = sorted(first_with.keys() - set(ignored))
    if not present:
        raise InputError("data.ignore_values: that is every pixel, so there is nothing to learn.")
    if not (values or num_classes) and present[-1] >= max(_FEW, 2 * len(present)):
        raise _unnumbered(sorted(first_with))
    classes = list(values or range(num_classes or max(2, present[-1] + 1)))
    if unknown := sorted(set(present).difference(classes)):
        key = "data.mask_values" if values else "data.num_classes"
        raise InputError(
            f"{first_with[unknown[0]]} has pixels of the value {unknown[0]}, which {key} does not "
            "allow for. Change that key, or list the value in data.ignore_values."
        )
    if skipped := [value for value in ignored if value in first_with]:
        logger.info("Pixels of the value %s are not trained on or scored.", _joined(skipped))
    numbers = np.full(_VALUES, IGNORED, dtype=np.int16 if len(classes) < 2**15 else np.int32)
    numbers[classes[:_VALUES]] = np.arange(len(classes[:_VALUES]))
    numbers[list(ignored)] = IGNORED
    target = Target("pixels", len(classes), tuple(map(str, values or ())))
    return [replace(p, y=numbers[y], target=target) for p, y in zip(parts, masks, strict=True)]


def _unnumbered(values: list[int]) -> UnnumberedMasks:
    error = UnnumberedMasks(
        f"data.mask_values: the masks' values, {_joined(values)}, are not classes numbered from 0. "
        f"List each class's value, as in mask_values = [{_joined(values)}], and any that are not "
        "scored in data.ignore_values."
    )
    error.values = values
    return error


def _joined(values: Sequence[int]) -> str:
    return ", ".join(map(str, values[:20])) + ", ..." * (len(values) > 20)


def _read_masks(part: Part, white: int, seen: _Seen) -> np.ndarray:
    """[rows, height, width]. `white` is the value of that colour in a file of one bit."""
    from PIL import Image, ImageOps

    assert isinstance(part.x, ImageFiles)
    paths, (_, height, width) = part.pairs.paths, part.x.form
    _require_room(part, 4 * len(paths) * height * width)
    masks = np.empty((len(paths), height, width), dtype=np.uint16)
    for row, path in enumerate(paths):
        with naming_rows(part.place), opened(part.x.paths[row], row) as image:
            is_turned = image.getexif().get(0x0112, 1) > 4  # the orientation
            size = image.size[::-1] if is_turned else image.size
        with naming_rows(lambda row: str(paths[row])), opened(path, row) as stored:
            mask = ImageOps.exif_transpose(stored)
            if mask.size != size:
                raise BadRow(
                    f"it is {mask.width}x{mask.height} pixels, but its image is {size[0]}x"
                    f"{size[1]}. Save the two in one size."
                )
            pixels = _values(mask, is_lossy=stored.format == "JPEG")
            pixels = pixels * white if mask.mode == "1" else pixels
            for value in np.flatnonzero(np.bincount(pixels.ravel())).tolist():
                seen.first_with.setdefault(value, path)
                if mask.mode != "1":
                    seen.shades.add(value)
                if mask.mode in ("P", "PA"):
                    colour = (mask.getpalette() or [])[3 * value :][:3]
                    _check_colour(value, colour, path, seen.colours)
            if part.x.is_resized:  # any blend of two classes would be a third
                whole = Image.fromarray(pixels.astype(np.int32))
                pixels = np.asarray(ImageOps.fit(whole, (width, height), Image.Resampling.NEAREST))
            elif size != (width, height):
                raise BadRow(
                    f"it is {size[0]}x{size[1]} pixels, but the first image is {width}x{height}. "
                    "Set data.image_size to scale them all to one size."
                )
            masks[row] = pixels
    return masks


def _values(mask: Any, is_lossy: bool) -> np.ndarray:
    """[height, width]: places in the palette, or shades of grey."""
    if mask.mode == "F":
        raise BadRow("it holds floats. Save each pixel's class as a whole number.")
    pixels = np.asarray(mask).astype(np.int32)
    if pixels.ndim == 3:
        bands = dict(zip(mask.getbands(), np.moveaxis(pixels, 2, 0), strict=True))
        alpha = bands.pop("A", None)
        pixels, *others = bands.values()
        if any(np.abs(other - pixels).max() > _BLUR * is_lossy for other in others):
            raise BadRow(
                "it is in colour, with no palette. Save it with a palette or in grey, with one "
                "value for each class."
            )
        if alpha is not None and np.ptp(alpha) and not np.ptp(pixels):
            raise BadRow("its shapes are only in its transparency. Save that channel as the mask.")
    if is_lossy:
        if np.mean((pixels > _BLUR) & (pixels < 255 - _BLUR)) > 0.05 or 0 < pixels.max() <= _BLUR:
            raise BadRow("JPEG blurs a mask's values, unless it is black and white. Use PNG.")
        return np.where(pixels < 128, 0, 255)
    if pixels.min() < 0 or pixels.max() >= _VALUES:
        raise BadRow(f"its values are not from 0 to {_VALUES - 1:,}. Number the classes from 0.")
    return pixels


def _check_colour(
    value: int, colour: list[int], path: Path, colours: dict[int, tuple[list[int], Path]]
) -> None:
    """Programs that shrink PNG files give each its own palette, and so its own numbers."""
    known, first = colours.setdefault(value, (colour, path))
    if known != colour:
        raise BadRow(
            f"its palette gives {value} the colour {tuple(colour)}, but {first} gives it "
            f"{tuple(known)}. Save all masks with one palette, or in grey."
        )


def _require_room(part: Part, size: int) -> None:
    cure = "Set a smaller data.image_size, or read them as needed in a torch data set."
    limits.check_memory(part.name, size, f"the labels of {counted(len(part.y), 'image')}", cure)


def _role(name: str) -> str:
    return _ROLES.get(name.lower(), "")


def _has_images(folder: Path) -> bool:
    return any(map(is_image, _files(folder, _DEPTH - 1)))


def _files(folder: Path, depth: int) -> Iterator[Path]:
    for path in entries(folder):
        yield from _files(path, depth - 1) if depth and path.is_dir() else [path]
