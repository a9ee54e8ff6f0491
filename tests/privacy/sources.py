"""One federation, saved as each kind of source. It is a dict of clients, each a list of rows."""

import json
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch.utils.data import Dataset, TensorDataset

SCHEMA = {
    "format": 1,
    "label": {"name": "y", "type": "category", "categories": ["0", "1"]},
    "features": [
        {"name": "dose", "type": "number", "shift": 1, "scale": 0.1},
        {"name": "day", "type": "date", "shift": 19723, "scale": 100},
        {"name": "ward", "type": "category", "categories": ["Süd", "Nord"]},
        {"name": "code", "type": "category", "categories": ["07", "7"]},
    ],
}
# Cells that a reader might take as a sign of how their whole column is written.
ODD_CELLS = [
    {"dose": "1,02"},
    {"dose": "12 kg"},
    {"dose": "unknown"},
    {"day": "01/13/2024"},
    {"day": "2024-01-05T10:00:00+09:00"},
    {"code": "seven"},
]


class Row(NamedTuple):
    x: tuple[int, ...]  # four bytes
    y: int
    odd: dict | None = None  # for a table


def random_row(random, odd=None):
    return Row(tuple(random.integers(256, size=4).tolist()), int(random.integers(2)), odd)


def _frame(rows):
    def cells(row):
        a, b, c, d = row.x
        written = {"dose": f"1.{a:03}", "day": f"{1 + b % 12:02}/{1 + c % 12:02}/2024"}
        written |= {"ward": ["Süd", "Nord"][d % 2], "code": ["07", "7"][d // 128], "y": row.y}
        return written | (row.odd or {})

    return pd.DataFrame(map(cells, rows))


def _arrays(rows):
    return np.array([row.x for row in rows], np.float32) / 256, np.array([row.y for row in rows])


def _table(folder, source, **more):
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    keys = {"schema": str(folder / "schema.json"), "decimal": ".", "day_first": True}
    return {"source": str(folder / source), **keys, **more}, {}


def csv_files(folder, clients):
    for name, rows in clients.items():
        _frame(rows).to_csv(folder / f"{name}.csv", sep=";", index=False)
    return _table(folder, "*.csv")


def _one_frame(clients):
    return pd.concat(_frame(rows).assign(site=name) for name, rows in clients.items())


def csv_with_a_client_column(folder, clients):
    _one_frame(clients).to_csv(folder / "all.csv", index=False)
    return _table(folder, "all.csv", client_column="site")


def parquet(folder, clients):
    _one_frame(clients).to_parquet(folder / "all.parquet", index=False)
    return _table(folder, "all.parquet", client_column="site")


def npz(folder, clients):
    x, y = _arrays([row for rows in clients.values() for row in rows])
    owners = np.repeat([*clients], [*map(len, clients.values())])
    np.savez(folder / "all.npz", x=x, y=y, clients=owners)
    return {"source": str(folder / "all.npz"), "num_classes": 2}, {}


def leaf(folder, clients):
    lists = {name: [array.tolist() for array in _arrays(rows)] for name, rows in clients.items()}
    users = {name: {"x": x, "y": y} for name, (x, y) in lists.items()}
    (folder / "all.json").write_text(json.dumps({"users": sorted(users), "user_data": users}))
    return {"source": str(folder / "all.json"), "num_classes": 2}, {}


def images(folder, clients):
    for name, rows in clients.items():
        for place, row in enumerate(rows):
            (home := folder / name / f"class {row.y}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.array(row.x, np.uint8).reshape(2, 2)).save(home / f"{place}.bmp")
    return {"source": str(folder)}, {}


def _tensors(clients):
    return [TensorDataset(*map(torch.from_numpy, _arrays(clients[n]))) for n in sorted(clients)]


def tensors(folder, clients):
    return {"num_classes": 2}, {"clients": _tensors(clients)}


class _Lazy(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, place):
        x, y = self.rows[place]
        return x + 1e-7 * torch.rand(4), y  # too little to move a sum, but enough to move a hash


def lazy(folder, clients):
    return {"num_classes": 2}, {"clients": [*map(_Lazy, _tensors(clients))]}


TABLES = [csv_files, csv_with_a_client_column, parquet]
SOURCES = [*TABLES, npz, leaf, images, tensors, lazy]
