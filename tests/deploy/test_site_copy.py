"""After a deployment, each site uses its copy of the model by itself."""

import shutil

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.results.prediction import predictions
from fedsim.simulation.scoring import evaluate
from tests.deploy.post import Post, experiment


def copy_at(post, name, run):
    return fedsim.load_run(post.site(name) / "runs" / run.summary["deployed"])


@pytest.mark.parametrize("method", ["Ditto", "FedRep"])
def test_it_is_the_sites_personal_model(tmp_path, no_report, method):
    settings = experiment({"client.method": method})
    simulated = fedsim.simulate(settings, out=tmp_path / "simulated", verbose=False)
    run = (post := Post(tmp_path / "home", settings)).deploy()
    found = [evaluate(copy_at(post, name, run), None, None, None, True) for name in post.names]
    losses = [each["metrics"]["loss"] for each in found]
    assert losses == pytest.approx(simulated.clients["test_loss"].tolist(), rel=1e-5)


def test_with_its_own_table_under_privacy(tmp_path, no_report):
    rng = np.random.default_rng(0)
    for name in "north", "south":
        age = rng.normal(60, 10, 80).round()
        rows = {"id": [f"{at:03}" for at in range(80)], "age": age, "ill": age > 60}
        pd.DataFrame(rows).to_csv(tmp_path / f"{name}.csv", index=False)
    (tmp_path / "schema.json").write_text(
        '{"format": 1, "label": {"name": "ill", "type": "category", "categories": ["False", '
        '"True"]}, "features": [{"name": "age", "type": "number", "shift": 60.0, "scale": 10.0}]}'
    )
    (tmp_path / "net.py").write_text("import torch\nmake = lambda: torch.nn.Linear(1, 2)\n")
    settings = {
        "data": {"schema": str(tmp_path / "schema.json")},
        "model": f"{tmp_path / 'net.py'}:make",
        "privacy": {"level": "sample", "epsilon": 5.0},
    }
    data = {name: tmp_path / f"{name}.csv" for name in ("north", "south")}
    post = Post(tmp_path / "home", experiment(settings), data, sites=list(data))
    run = post.deploy()
    held_out = 80 - run.clients["examples"][0]
    expected = list(predictions(run, data["north"], None, True, ["id"]))
    folder = shutil.move(copy_at(post, "north", run).path, tmp_path / "copy")
    shutil.rmtree(tmp_path / "home")
    (tmp_path / "net.py").unlink()

    copy = fedsim.load_run(folder)
    assert list(predictions(copy, data["north"], None, True, ["id"])) == expected
    assert expected[0][8][0] == "007"
    assert evaluate(copy, None, None, None, True)["rows"] == held_out
