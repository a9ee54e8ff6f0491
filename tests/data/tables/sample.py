"""A small table, and a way to load files as a run does."""

import numpy as np
import torch

from fedsim import Experiment
from fedsim.preparation.data import load_federation
from fedsim.preparation.objects import Objects

HEADER = ["site", "body mass", "change", "ward", "seen on", "outcome"]


def rows(count=24, seed=0):
    rng = np.random.default_rng(seed)
    return [
        [
            ["Nord", "Süd"][at % 2],
            f"{rng.uniform(1000, 5000):.2f}",
            "" if at == 5 else f"{rng.normal():.1f}",
            ["A 1", "Café", "x, y"][at % 3],
            f"2024-{at % 12 + 1:02}-{at % 9 + 10}",
            ["no", "yes"][at // 2 % 2],
        ]
        for at in range(count)
    ]


def as_text(table, separator=","):
    cells = ([f'"{cell}"' if separator in cell else cell for cell in row] for row in table)
    return "".join(separator.join(row) + "\n" for row in cells)


def write(path, content):
    content = content if isinstance(content, str | bytes) else as_text(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def load(source, seed=0, **data):
    data = {"source": source, "label": "outcome", "test_fraction": 0.0} | data
    paths = {key: str(value) for key, value in data.items() if hasattr(value, "parent")}
    settings = Experiment(data=data | paths).data
    return load_federation(settings, Objects(), seed, torch.device("cpu"))[0]


def inputs(federation):
    return federation.train.examples.x


def labels(federation):
    return federation.train.examples.y


def features(federation):
    return {feature["name"]: feature for feature in federation.schema["features"]}
