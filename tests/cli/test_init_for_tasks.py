"""`fedsim init` writes an experiment that learns, whatever is predicted."""

import io
import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedsim
from fedsim.data.files.leaf import ALPHABET
from tests.cli.commands import status_of

RNG = np.random.default_rng(0)
SQUARES = RNG.integers(2, size=(40, 2, 2)).repeat(3, axis=1).repeat(3, axis=2)
PHOTOS = (40 + 150 * SQUARES + RNG.integers(40, size=SQUARES.shape)).astype(np.uint8)
IDS = RNG.integers(5, size=(60, 6))
STEPS = RNG.normal(size=(60, 6, 2)).astype(np.float32)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedsim.results.report.write_report", lambda run: None)


def trained(source):
    assert status_of("init", source, "--out", "a.toml", "--set", "data.clients=2") == 0
    assert status_of("run", "a.toml", "--set", "rounds=4", "--set", "client.epochs=5") == 0
    return tomllib.loads(Path("a.toml").read_text()), fedsim.load_run("runs/a").summary


def test_black_and_white_masks_from_folders_to_predictions(capsys):
    for name, images in {"images": PHOTOS, "masks": (255 * SQUARES).astype(np.uint8)}.items():
        Path("cells", name).mkdir(parents=True)
        for at, image in enumerate(images):
            Image.fromarray(image).save(f"cells/{name}/{at:02}.png")
    file, summary = trained("cells")
    assert (file["data"]["mask_values"], file["model"]["name"]) == ([0, 255], "unet")
    assert summary["test_iou"] > 0.9
    capsys.readouterr()
    assert status_of("predict", "runs/a", "cells") == 0
    found = pd.read_csv(io.StringIO(capsys.readouterr().out))["prediction"].map(json.loads)
    assert np.mean(np.array(found.tolist()) == 255 * SQUARES) > 0.95
    predicted = np.array(found.tolist()) > 0
    assert status_of("evaluate", "runs/a", "cells", "--json") == 0
    iou = (predicted & (SQUARES > 0)).sum() / (predicted | (SQUARES > 0)).sum()
    assert json.loads(capsys.readouterr().out)["metrics"]["iou"] == pytest.approx(iou)


@pytest.mark.parametrize("first", [-1, 1], ids=["the last", "each"])
def test_leafs_characters_from_a_file_to_predictions(capsys, first):
    texts = [("abc" * 4)[at % 3 :][:5] for at in range(30)]
    rows = {"x": [text[:-1] for text in texts], "y": [text[first:] for text in texts]}
    Path("plays.json").write_text(json.dumps({"user_data": {"a": rows, "b": rows}}))
    trained("plays.json")
    capsys.readouterr()
    assert status_of("predict", "runs/a", "plays.json") == 0
    found = pd.read_csv(io.StringIO(capsys.readouterr().out))
    ids = [json.dumps([ALPHABET.index(c) for c in y]).replace(" ", "") for y in rows["y"]]
    assert found["prediction"].tolist() == 2 * (ids if first == 1 else rows["y"])
    assert status_of("evaluate", "runs/a", "plays.json", "--json") == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("x", "y", "model", "metric", "least"),
    [
        (IDS, (IDS + 1) % 5, {"name": "lstm", "vocabulary": 5, "per_token": True}, "accuracy", 0.9),
        (IDS, IDS[:, -1] % 2, {"name": "lstm", "vocabulary": 5}, "accuracy", 0.9),
        (STEPS, STEPS.argmax(2), {"name": "lstm", "per_token": True}, "accuracy", 0.8),
        (PHOTOS, PHOTOS[:, None] / 255, {"name": "unet", "channels": 1}, "psnr", 15),
    ],
    ids=["tokens", "class of tokens", "steps", "image"],
)
def test_arrays(x, y, model, metric, least):
    np.savez("a.npz", x=x, y=y)
    file, summary = trained("a.npz")
    assert {k: v for k, v in file["model"].items() if k != "width"} == model
    assert summary[f"test_{metric}"] > least


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (IDS - 2, IDS[:, 0], "some are negative"),
        (IDS, IDS[:, :3], "No built-in model fits"),
        (PHOTOS[..., None].repeat(3, axis=3) / 255, SQUARES, "channels first"),
    ],
)
def test_refusals(capsys, x, y, message):
    np.savez("a.npz", x=x, y=y)
    assert status_of("init", "a.npz") == 2
    assert message in capsys.readouterr().err and not Path("a.toml").exists()
