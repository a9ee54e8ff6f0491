"""The search of experiments/private, its model, and the files that it wrote."""

import gzip
import math
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import correlate, uniform_filter
from torch.utils.data import TensorDataset

import fedsim
from experiments.private import __main__ as script
from experiments.private import cases
from experiments.private.cases import FOLDER, STARTS
from experiments.private.model import Edges, linear_on_edges
from experiments.private.report import draw, scores_in, to_markdown
from experiments.private.search import climb, inputs_for


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("fedsim.results.report.write_report", lambda run: None)


def random_images(count):
    return torch.rand(count, 1, 28, 28, generator=torch.Generator().manual_seed(0))


def test_an_images_features_are_what_scipy_finds_from_it_alone():
    images = random_images(3)
    image, tent = images[1, 0].double().numpy(), np.array([1, 3, 5, 7, 7, 5, 3, 1]) / 32
    before, after = (
        np.array([np.roll(np.pad(image, 1), (s * i, s * j), (0, 1))[1:-1, 1:-1] for i, j in ways])
        for ways in [[(1, 1), (1, 0), (1, -1), (0, 1)]]
        for s in (1, -1)
    )
    edges = np.abs([*(after - before), *(after + before - 2 * image)])
    edges = correlate(edges, np.outer(tent, tent)[None], mode="constant")[:, 2::4, 2::4]
    edges = np.log(edges + 0.003)
    pixels = image.reshape(7, 4, 7, 4).mean(axis=(1, 3))
    maps = np.array([*(edges - 0.8 * edges.mean(axis=0)), pixels**0.5])
    near, inside = (uniform_filter(m, (1, 3, 3), mode="constant") for m in (maps, maps * 0 + 1))
    maps = (maps - 0.7 * near / inside).reshape(9, 49)
    maps = (maps - maps.mean(axis=1)[:, None]) / (maps.var(axis=1)[:, None] + 1e-5) ** 0.5

    np.testing.assert_allclose(Edges()(images)[1], maps.flatten(), atol=1e-3)


def test_the_model_fits_itself_to_grey_images_and_refuses_others():
    scores = linear_on_edges((1, 9, 14), 3)(torch.zeros(2, 1, 9, 14))
    assert scores.shape == (2, 3)
    assert scores.isfinite().all()
    for shape in (3, 32, 32), (784,), (1, 4, 4):
        with pytest.raises(ValueError, match="grey images"):
            linear_on_edges(shape, 10)


@pytest.mark.parametrize("case", [STARTS[0], STARTS[3]], ids=lambda case: case.name)
def test_the_searchs_shortcut_trains_the_shipped_model(case, tmp_path):
    rows = TensorDataset(random_images(120), torch.arange(120) % 10)
    small = {"rounds": 3, "device": "cpu", "client.batch_size": 10}
    small |= {"data": {"clients": 6, "test_fraction": 0.0}}
    small |= {"server.clients_per_round": 4, "privacy.delta": 1e-3}
    experiment = fedsim.Experiment.load(case.path, small)
    whole = fedsim.simulate(experiment, clients=rows, out=tmp_path / "whole", verbose=False)
    short = fedsim.simulate(
        experiment.updated({"model": "linear"}),
        clients=inputs_for("edges", rows),
        out=tmp_path / "short",
        verbose=False,
    )
    torch.testing.assert_close(
        whole.state_dict()["1.weight"], short.state_dict()["fc1.weight"], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(("distance", "clip", "trials"), [(1, 1, 5), (4, 1, 6), (0.25, 4, 7)])
def test_climbing_finds_the_peak_and_tries_nothing_twice(distance, clip, trials):
    start, tried = replace(STARTS[0], distance=1, clip=1), []

    def accuracy(case):
        tried.append(case)
        return -abs(math.log(case.distance / distance)) - abs(math.log(case.clip / clip))

    best = climb(start, {"distance": 2, "clip": 4}, accuracy)
    assert best == replace(start, distance=distance, clip=clip)
    assert len(tried) == len(set(tried)) == trials


def test_each_case_has_a_file_that_its_search_can_reach():
    assert set(FOLDER.glob("*/*.toml")) == {start.path for start in STARTS}
    for start in STARTS:
        reachable = [
            replace(start, distance=start.distance * 2**i, clip=start.clip * 4**j).to_toml()
            for i in range(-4, 5)
            for j in range(-4, 5)
        ]
        assert start.path.read_text() in reachable
        experiment = fedsim.Experiment.load(start.path)
        assert (experiment.privacy.level, experiment.privacy.epsilon) == (
            start.level,
            start.epsilon,
        )


def write_idx(folder, split, count):
    """A class is the place of a bright band."""
    labels = np.arange(count, dtype=np.uint8) % 4
    images = np.zeros((count, 4, 7, 28), dtype=np.uint8)
    images[np.arange(count), labels] = 255
    images[..., 0] = np.random.default_rng(0).integers(9, size=(count, 4, 7))  # so that all differ
    for name, array in {"images-idx3": images.reshape(-1, 28, 28), "labels-idx1": labels}.items():
        header = np.array([0x800 + array.ndim, *array.shape], dtype=">u4").tobytes()
        (folder / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))


def test_the_search_needs_no_test_set_and_its_file_is_scored_and_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "FOLDER", tmp_path)
    monkeypatch.setattr(cases, "IMAGES", 400)
    case = replace(STARTS[8], rounds=3, share=1, distance=100)
    write_idx(tmp_path, "train", 400)
    script.search([case], tmp_path)
    assert "validation_fraction" not in tomllib.loads(case.path.read_text())["data"]

    out = tmp_path / "runs"
    with pytest.raises(ValueError, match="no finished runs"):
        scores_in(out, [case])
    write_idx(tmp_path, "t10k", 40)
    script.score([case], [0, 1], tmp_path, out)
    scores = scores_in(out, [case])
    assert 7.9 < scores["spent"][0] <= 8
    assert to_markdown(scores).endswith("| 100.0 ± 0.0 | 2 |")
    draw(scores, tmp_path / "picture.svg")
    assert "sample level, 10 clients" in (tmp_path / "picture.svg").read_text()
