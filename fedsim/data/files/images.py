"""Folders of images: `class/image` or `client/class/image`."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.data.checks import BadRow, naming_rows
from fedsim.data.federation import Indices
from fedsim.data.files import parts as stored
from fedsim.data.files.parts import Part
from fedsim.data.paths import is_hidden, natural_order, report_left_out
from fedsim.errors import InputError, describe

logger = logging.getLogger(__name__)

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
# Pillow goes by content, and would hand some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MIXED = (
    "data.source: some images are grey and some in colour, so a single one could decide the "
    "model's channels, which epsilon does not cover. Convert them alike."
)
_GREY_MODES = ("1", "L", "LA")
_SURVEY_FILES = 1000


@dataclass(frozen=True)
class ImageFiles:
    """Reads like an array of bytes, [images, channels, height, width]."""

    paths: Sequence[Path]
    form: tuple[int, int, int] = (0, 0, 0)  # until `with_one_form`
    is_resized: bool = False
    itemsize: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.paths), *self.form)

    def __getitem__(self, rows: Indices) -> np.ndarray:
        pixels = np.empty((len(rows), *self.form), dtype=np.uint8)
        for index, row in enumerate(rows):
            with opened(self.paths[row], index) as image:
                pixels[index] = self._decode(image)
        return pixels

    def _decode(self, image: Any) -> np.ndarray:
        from PIL import ImageOps

        channels, height, width = self.form
        if image.mode[0] in "IF":
            raise BadRow("it has more than 8 bits a channel. Store such images as floats in NPZ.")
        if channels == 1 and image.mode not in _GREY_MODES:
            raise BadRow("it is in colour, but the sampled images are grey. Convert it.")
        image = ImageOps.exif_transpose(image).convert("L" if channels == 1 else "RGB")
        if self.is_resized:
            image = ImageOps.fit(image, (width, height))
        elif image.size != (width, height):
            raise BadRow(
                f"it is {image.width}x{image.height} pixels, but the first image is "
                f"{width}x{height}. Set data.image_size to scale them all to one size."
            )
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def holds_images(folder: Path) -> bool:
    """Whether any lie where they would be read."""
    return any(folders and is_image(path) for folders, path in _walk(folder))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not is_hidden(path)


def read_images(folder: Path) -> list[Part]:
    images: list[tuple[tuple[str, ...], Path]] = []
    others = []
    for folders, path in _walk(folder):
        if folders and is_image(path):
            images.append((folders, path))
        else:
            others.append(path)
    depth, first = len(images[0][0]), images[0][1]
    if odd := next((path for folders, path in images if len(folders) != depth), None):
        raise InputError(
            f"{odd} lies at another depth than {first}. Keep all images in class/image, or all "
            "in client/class/image."
        )
    report_left_out(folder, others)
    paths = [path for _, path in images]
    y = np.array([folders[-1] for folders, _ in images])
    part = Part("train", str(folder), ImageFiles(paths), y, lambda row: str(paths[row]))
    if depth == 1:
        return [part]
    numbers: dict[str, int] = {}
    owners = np.array([numbers.setdefault(folders[0], len(numbers)) for folders, _ in images])
    return [replace(part, clients=list(numbers), owners=owners)]


def with_one_form(parts: Sequence[Part], size: int | None) -> list[Part]:
    """Give all the parts' images one size, and three channels unless all are grey."""
    from PIL import ImageOps

    paths = [path for part in parts if isinstance(part.x, ImageFiles) for path in part.x.paths]
    if not paths:
        if size:
            raise InputError("data.image_size: it applies only to folders of images. Remove it.")
        return list(parts)
    with naming_rows(lambda row: str(paths[row])):
        with opened(paths[0], 0) as image:
            width, height = (size, size) if size else ImageOps.exif_transpose(image).size
        is_large = len(paths) * width * height > stored.LARGE_BYTES / 3
        greys, transparent = set(), []
        for row in range(0, len(paths), max(1, is_large * len(paths) // _SURVEY_FILES)):
            with opened(paths[row], row) as image:
                greys.add(image.mode in _GREY_MODES)
                transparent += [paths[row]] * image.has_transparency_data
    if transparent:
        logger.info("Transparency is left out of the images, such as %s.", transparent[0])
    form, inferred = (1 if all(greys) else 3, height, width), (_MIXED,) * (len(greys) > 1)
    return [
        replace(part, x=ImageFiles(part.x.paths, form, is_resized=bool(size)), inferred=inferred)
        if isinstance(part.x, ImageFiles)
        else part
        for part in parts
    ]


@contextmanager
def opened(path: Path, row: int) -> Iterator[Any]:
    from PIL import Image

    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except BadRow as error:
        raise BadRow(str(error), row) from error
    except Exception as error:  # Pillow's decoders raise many kinds
        message = f"it cannot be read as an image ({describe(error)}). Replace or remove it."
        raise BadRow(message, row) from error


def _walk(folder: Path, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Path]]:
    """What lies two folders down at most, with the folders above it. An empty folder is itself."""
    names = sorted((path.name for path in folder.iterdir()), key=natural_order)
    if not names:
        yield (), folder
    for path in (folder / name for name in names):
        if len(above) < 2 and not is_hidden(path) and path.is_dir():
            yield from _walk(path, (*above, path.name))
        else:
            yield above, path
