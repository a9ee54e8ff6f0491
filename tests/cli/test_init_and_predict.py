"""From a user's files to predictions, by the commands alone."""

import io
import json
import re
import tomllib

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedsim
from tests.cli.commands import status_of


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedsim.results.report.write_report", lambda run: None)

    def run(line, status=0):
        found = status_of(*line.split())
        out, err = capsys.readouterr()
        assert found == status, err
        return err if status else out

    return run


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"site": rng.choice(["a", "b"], 200), "size": rng.normal(50, 9, 200)})
    return frame.assign(hue=rng.choice(["red", "blue"], 200))


def table(text):
    return pd.read_csv(io.StringIO(text))


def test_init_with_no_data_and_never_over_a_file(command, tmp_path):
    command("init")
    text = (file := tmp_path / "digits.toml").read_text()
    assert "exists already" in command("init", status=2)
    assert file.read_text() == text
    file.write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", text))
    command("run digits.toml --set rounds=1")
    assert fedsim.load_run("runs/digits").summary["epsilon"] == pytest.approx(3, abs=0.05)
    assert "no file" in command("init absent.csv", status=2)
    assert not (tmp_path / "absent.toml").exists()


def test_classes_from_a_table(command, frame, tmp_path):
    frame["verdict"] = np.where(frame["size"] > 50, "=big", "small")
    frame.assign(id=range(200)).to_csv("old.csv", index=False)
    command("init old.csv")
    data = tomllib.loads((tmp_path / "old.toml").read_text())["data"]
    assert data == {"source": "old.csv", "label": "verdict", "client_column": "site"}
    command("run old.toml --set rounds=5")
    (tmp_path / "new.csv").write_text("Hue;Size\nRED;80,5\n\ngreen;20\n")
    found = table(command("predict runs/old new.csv"))
    assert found[["line", "prediction"]].to_numpy().tolist() == [[2, "'=big"], [4, "small"]]
    size = json.loads((tmp_path / "runs/old/schema.json").read_text())["features"][0]
    x = [
        [(80.5 - size["shift"]) / size["scale"], 0, 1],
        [(20 - size["shift"]) / size["scale"], 0, 0],
    ]
    expected = fedsim.load_run("runs/old").model()(torch.tensor(x)).softmax(1).detach()
    np.testing.assert_allclose(found[["probability/=big", "probability/small"]], expected, 1e-4)

    (tmp_path / "new.csv").write_text("hue,sise\nred,1\n")
    assert "lacks the column 'size'. It has 'sise'" in command("predict runs/old new.csv", 2)
    assert "no personal models" in command("predict runs/old old.csv --client a", 2)


def test_numbers_from_files_with_no_header(command, frame, tmp_path):
    frame["price"] = 1000 * frame["size"] - 5000 * (frame["hue"] == "red")
    (tmp_path / "shops").mkdir()
    for name, part in {"x": frame[:80], "y": frame[80:160], "test": frame[160:]}.items():
        part.to_csv(f"shops/{name}.csv", index=False, header=False)
    command("init shops")
    command("run shops.toml")
    frame[160:].drop(columns="price").to_csv("new.csv", index=False, header=False)
    errors = (
        table(command("predict runs/shops new.csv"))["prediction"] - frame["price"][160:].values
    )
    rmse = fedsim.load_run("runs/shops").summary["test_rmse"]
    assert np.sqrt((errors**2).mean()) == pytest.approx(rmse, rel=1e-3)
    assert rmse < frame["price"].std() / 4


def test_a_users_model_runs_only_when_asked(command, frame, tmp_path):
    frame.to_csv("a.csv", index=False)
    (tmp_path / "net.py").write_text("import torch\nmake = lambda: torch.nn.Linear(1, 2)\n")
    command("init a.csv --set data.label=hue")
    command("run a.toml --set rounds=1 --set model=net.py:make")
    assert "--run-code" in command("predict runs/a a.csv", 2)
    assert len(table(command("predict runs/a a.csv --run-code"))) == 200


def test_each_clients_own_model(command, frame):
    frame.assign(label=frame["site"] == "a").to_csv("a.csv", index=False)
    command("init a.csv")
    command("run a.toml --set rounds=3 --set baseline=alone")
    assert "--client" in command("predict runs/a a.csv", 2)
    for client in "ab":
        found = table(command(f"predict runs/a a.csv --client {client}"))
        assert set(found["prediction"]) == {client == "a"}


def test_arrays(command):
    x = np.random.default_rng(0).normal(0, 100, (200, 3))
    np.savez("a.npz", x=x, y=np.where(x[:, 0] > 0, "up", "down"))
    command("init a.npz")
    command("run a.toml")
    np.savez("new.npz", x=[[300.0, 0, 0], [-300, 0, 0]])
    assert table(command("predict runs/a new.npz"))["prediction"].tolist() == ["up", "down"]
    for message, x in {"shape (2,)": [[1.0, 2]], "row 0": [[np.inf] * 3], "pickle": [{}]}.items():
        np.savez("new.npz", x=x)
        assert message in command("predict runs/a new.npz", 2)


def test_images(command, tmp_path):
    for name, shade in {"dark": 10, "light": 200}.items():
        (tmp_path / "photos" / name).mkdir(parents=True)
        for at in range(15):
            Image.new("L", (4, 4), shade + at).save(f"photos/{name}/{at}.png")
    command("init photos")
    command("run photos.toml")
    found = table(command("predict runs/photos photos"))
    assert found["prediction"].tolist() == ["dark"] * 15 + ["light"] * 15
    assert found["file"][0].endswith("dark/0.png")
