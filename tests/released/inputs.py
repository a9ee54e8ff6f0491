"""A user's files. The stored folders know them by their digests, so never change what they hold."""

import json
import shutil
from pathlib import Path

import numpy as np

SITES = {"east": 30, "north": 44, "west": 22}
SCHEMA = {
    "format": 1,
    "label": {"name": "outcome", "type": "category", "categories": ["home", "ward"]},
    "features": [
        {"name": "age", "type": "number", "shift": 50, "scale": 16, "flag_missing": True},
        {"name": "admitted", "type": "date", "shift": 19736, "scale": 8},
        {"name": "unit", "type": "category", "categories": ["A", "B"]},
    ],
}


def rows(count, first):
    """Whole 32nds from a formula, so that every machine and every numpy gives the same bits."""
    cells = np.arange(4 * first, 4 * (first + count)).reshape(count, 4)
    x = (cells * cells * 7 % 67 - 33).astype(np.float32) / 32
    return x, x[:, :3].argmax(axis=1)


def table(count, first):
    lines = ["age,admitted,unit,outcome"]
    for row in range(first, first + count):
        age = 20 + row * row * 7 % 67
        cells = ["" if row % 13 == 5 else age, f"2024-01-{1 + row * 5 % 28:02}", "AB"[row % 3 % 2]]
        lines.append(",".join(map(str, [*cells, "ward" if age > 50 else "home"])))
    return "\n".join(lines) + "\n"


def write_inputs(folder):
    x, y = rows(sum(SITES.values()), 0)
    np.savez(folder / "sites.npz", x=x, y=y, clients=np.repeat([*SITES], [*SITES.values()]))
    np.savez(folder / "pooled.npz", x=x, y=y)
    np.savez(folder / "test.npz", **dict(zip("xy", rows(20, 100), strict=True)))
    np.savez(folder / "new.npz", x=rows(2, 130)[0])

    images = (np.arange(64 * 72).reshape(72, 8, 8) ** 2 * 7 % 251).astype(np.uint8)
    labels = np.arange(72) % 3
    np.savez(folder / "images.npz", x=images, y=labels, x_test=images[:9], y_test=labels[:9])

    (folder / "visits").mkdir()
    for number, (site, count) in enumerate(SITES.items()):
        (folder / "visits" / f"{site}.csv").write_text(table(count, 50 * number))
    (folder / "test.csv").write_text(table(20, 200))
    (folder / "new.csv").write_text(table(2, 230))
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    shutil.copy(Path(__file__).with_name("own_code.py"), folder)
