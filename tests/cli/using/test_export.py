"""`fedsim export`: onnxruntime, given raw rows, agrees with `fedsim predict`."""

import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.cli.using.support import TABLE, probabilities, table
from tools.docs import ROOT

onnxruntime = pytest.importorskip("onnxruntime", reason="needs the extra called onnx")


@pytest.fixture
def export(command):
    """Gives a function from inputs to the output, and the file's metadata."""

    def run(options=""):
        command(f"export run --out model.onnx {options}")
        session = onnxruntime.InferenceSession("model.onnx")

        def call(given):
            def column(each):
                values = given[each.name]
                if each.type == "tensor(string)":
                    return values.astype(object).fillna("").map(str).to_numpy(object)
                return np.asarray(values, float) if each.type == "tensor(double)" else values

            return session.run(None, {each.name: column(each) for each in session.get_inputs()})[0]

        return call, session.get_modelmeta().custom_metadata_map

    return run


def test_heart(command, train, export, shared_data):
    data = tomllib.loads((ROOT / "experiments/heart.toml").read_text())["data"]
    source = str(shared_data / "heart/processed.*.data")
    train(data | {"source": source, "missing": [-9, 200]}, {"model": "mlp"})
    model, facts = export()
    assert json.loads(facts["classes"]) == ["0", "1 or 2 or 3 or 4"]
    for file in sorted((shared_data / "heart").iterdir()):
        rows = pd.read_csv(file, names=data["columns"], na_values="?")
        expected = probabilities(command(f"predict run {file}"))
        np.testing.assert_allclose(model(rows), expected, atol=2e-6)


def test_penguins_and_never_over_a_file(command, train, export, shared_data):
    rows = pd.read_csv(source := shared_data / "penguins/penguins.csv")
    train({"source": str(source), "label": "species", "clients": 2})
    model, facts = export()
    assert json.loads(facts["classes"]) == ["Adelie", "Chinstrap", "Gentoo"]
    rows.loc[:2, "island"], rows.loc[4:5, "sex"] = ["Atlantis", "DREAM", "biscoe"], ["Male", "?"]
    rows.to_csv("new.csv", index=False)
    expected = probabilities(command("predict run new.csv"))
    np.testing.assert_allclose(model(rows), expected, atol=2e-6)
    np.testing.assert_allclose(model(rows[:1]), expected[:1], atol=2e-6)
    content = Path("model.onnx").read_bytes()
    assert b".py" not in content
    assert "exists already" in command("export run --out model.onnx", 2)
    assert Path("model.onnx").read_bytes() == content
    assert "Cannot write" in command(f"export run --out {'long' * 100}.onnx", 1)


def test_a_clients_numbers_from_dates_and_awkward_names(command, train, export, patients):
    days = pd.Series(19000.0 + np.arange(500) % 90)
    rows = patients.rename(columns={"ward": "prediction"})
    rows["output"] = pd.to_datetime(days, unit="D").dt.strftime("%Y-%m-%d")
    rows.loc[3, "output"], days[3] = "1970-01-02", 1
    rows.to_csv("old.csv", index=False)
    train(TABLE | {"label": "age", "missing": ["1970-01-02"]}, {"client.method": "Ditto"})
    expected = table(command("predict run old.csv --client b"))[["prediction"]]
    model, _ = export("--client b")
    np.testing.assert_allclose(model(rows.assign(output=days)), expected, rtol=1e-6)


def test_images_and_a_model_that_squeezes_its_one_score(command, train, export):
    Path("net.py").write_text(
        "from torch import nn\nclass Net(nn.Sequential):\n"
        "    def forward(self, x): return super().forward(x).squeeze()\n"
        "make = lambda: Net(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Conv2d(2, 1, 6))\n"
    )
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(20, 3, 8, 8), dtype=np.uint8)
    np.savez("a.npz", x=x, y=rng.choice(["cat", "dog"], 20))
    train({"source": "a.npz", "clients": 2}, {"model": f"{Path.cwd()}/net.py:make"})
    expected = probabilities(command("predict run a.npz --run-code"))
    model, _ = export("--run-code")
    for rows in 1, 20:
        found = model({"x": x[:rows] / np.float32(255)})
        np.testing.assert_allclose(found, expected[:rows], atol=2e-6)


@pytest.mark.parametrize(
    ("result", "message"),
    [("x if x.sum() > 0 else -x", "may not branch"), ("x + torch.rand_like(x)", "other results")],
)
def test_what_no_graph_holds_is_refused(command, train, patients, result, message):
    Path("net.py").write_text(
        "import torch\nclass Net(torch.nn.Linear):\n"
        f"    def forward(self, x): return super().forward({result})\n"
        "make = lambda: Net(4, 2)\n"
    )
    train(TABLE, {"model": f"{Path.cwd()}/net.py:make"})
    assert message in command("export run --out model.onnx --run-code", 2)
    assert not Path("model.onnx").exists()
