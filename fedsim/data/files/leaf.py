"""LEAF's JSON (Caldas et al., arXiv 1812.01097): each user's `x` and `y`, under `user_data`."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedsim import limits
from fedsim.data.files.parts import Part
from fedsim.errors import InputError, counted, describe, listed
from fedsim.files import parse_json
from fedsim.text import read_text

logger = logging.getLogger(__name__)

# LEAF's own, so that a character has one number in every file and at every site.
ALPHABET = "\n !\"&'(),-.0123456789:;>?ABCDEFGHIJKLMNOPQRSTUVWXYZ[]abcdefghijklmnopqrstuvwxyz}"
_CHARACTER_NAMES = tuple({"\n": "newline", " ": "space"}.get(c, c) for c in ALPHABET)
_FEMNIST_IMAGE = (1, 28, 28)
# LEAF leaves out of Shakespeare's test set the windows that overlap training's, but counts them.
_OVERLAP = 79


def read_leaf(path: Path) -> list[Part]:
    users = _users(path)
    sizes = [len(rows["y"]) for rows in users.values()]
    names, starts = list(users), np.cumsum([0, *sizes])
    owners = np.repeat(np.arange(len(names)), sizes)
    if not len(owners):
        raise InputError(f"{path} has no rows. Name a file that has some.")

    def place(row: int) -> str:
        return f"{path}, user {names[owners[row]]!r}, row {row - starts[owners[row]]}"

    x, y = (_array([v for rows in users.values() for v in rows[k]], k, place) for k in "xy")
    classes: tuple[str, ...] = ()
    if x.dtype.kind == "U":
        if x.ndim > 1 or str(x[0]).lower().endswith((".jpg", ".png")):
            raise InputError(
                f"{place(0)}: x is words or a file's name, which need a vocabulary or the images. "
                'Prepare such data in a function, and name it as "file.py:function".'
            )
        x = _characters(x, place)
        if y.dtype.kind == "U" and y.ndim == 1 and len(y[0]) in (1, x.shape[1]):
            y, classes = _characters(y, place), _CHARACTER_NAMES
    elif x.dtype.kind == "f" and x.shape[1:] == (np.prod(_FEMNIST_IMAGE),):
        x = x.reshape(-1, *_FEMNIST_IMAGE)
    if y.dtype.kind == "f" and ((y == y.round()) & (np.abs(y) < 2**53)).all():
        y = y.astype(np.int64)  # FedProx's files write classes as floats
    with np.errstate(over="ignore"):
        x = x.astype(np.float32) if x.dtype.kind == "f" else x
    x = x if x.ndim > 1 else x[:, None]
    return [Part("train", str(path), x, y, place, names, owners, classes=classes)]


def _users(path: Path) -> dict[str, dict[str, list[Any]]]:
    try:
        content = parse_json(read_text(path))
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON ({describe(error)}).") from error
    if not isinstance(content, dict) or not isinstance(data := content.get("user_data"), dict):
        raise InputError(
            f"{path} is not in LEAF's format, as it has no user_data. It should be "
            '{"users": [...], "user_data": {user: {"x": [...], "y": [...]}}}.'
        )
    given = content.get("users", list(data))
    names = list(map(str, given)) if isinstance(given, list) else []
    if odd := sorted(set(names) ^ data.keys()):
        raise InputError(
            f"{path}: only one of users and user_data has {listed(odd)}. "
            "List the same users in both."
        )
    users = {name: data[name] for name in names}
    for name, rows in users.items():
        x, y = (rows.get(key) if isinstance(rows, dict) else None for key in "xy")
        if not (isinstance(x, list) and isinstance(y, list) and len(x) == len(y)):
            raise InputError(f"{path}, user {name!r}: x and y must be lists of one length.")
    stated, held = content.get("num_samples"), [len(users[name]["y"]) for name in names]
    if stated not in (None, held, [count + _OVERLAP for count in held]):
        logger.warning("%s: num_samples is not what user_data holds, which is used.", path)
    return users


def _array(values: list[Any], key: str, place: Callable[[int], str]) -> np.ndarray:
    """All numbers or all text, in one shape. numpy alone would turn a mixture into text."""
    try:
        array = np.array(values)
        if array.dtype.kind in "biuf" and array.size:
            return array
    except ValueError:
        pass
    first = None
    for row, value in enumerate(values):
        try:
            form = _form(value)
        except RecursionError:
            raise InputError(f"{place(row)}, {key}: {limits.TOO_DEEP}.") from None
        if form is None:
            raise InputError(
                f"{place(row)}: {key} is empty, ragged or null, or mixes numbers and text. "
                "Correct or remove the row."
            )
        if form != (first := first or form):
            raise InputError(
                f"{place(row)}: {key} is {form}, but the first is {first}. Make the rows alike."
            )
    return np.array(values)


def _form(value: Any, depth: int = 0) -> str | None:
    if isinstance(value, list):
        if depth == limits.NESTING:
            raise RecursionError
        forms = {_form(item, depth + 1) for item in value}
        inner = forms.pop() if len(forms) == 1 else None
        return inner and f"{len(value)} x {inner}"
    if isinstance(value, str):
        return "text" if value else None
    is_number = isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63)
    return "number" if is_number else None


def _characters(texts: np.ndarray, place: Callable[[int], str]) -> np.ndarray:
    """[rows, length]: each character's place in the alphabet."""
    lengths = np.char.str_len(texts)
    if len(odd := np.flatnonzero(lengths != lengths[0])):
        raise InputError(
            f"{place(odd[0])}: the text has {counted(lengths[odd[0]], 'character')}, but the first "
            f"has {lengths[0]}. Cut or pad them to one length."
        )
    points = texts.view(np.uint32).reshape(len(texts), -1)
    table = np.full(max(int(points.max()) + 1, 128), -1, dtype=np.int8)
    table[[ord(character) for character in ALPHABET]] = np.arange(len(ALPHABET))
    numbers = table[points]
    if (unknown := numbers < 0).any():
        logger.warning(
            "%s: characters outside LEAF's alphabet are read as spaces, %s times in all: %s.",
            place(np.flatnonzero(unknown.any(axis=1))[0]),
            f"{unknown.sum():,}",
            listed(chr(point) for point in np.unique(points[unknown])),
        )
        numbers[unknown] = ALPHABET.index(" ")
    return numbers
