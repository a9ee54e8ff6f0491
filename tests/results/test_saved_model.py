import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import fedsim
from fedsim.clients.methods import FedEM, FedPer
from fedsim.data.federation import Federation, Target
from fedsim.errors import InputError
from fedsim.results import outputs
from fedsim.results.tables import GrowingTable
from tests.results.synthetic import write_run
from tests.support import client_data, datasets, small_mlp

NAMES = (
    *("=1+1", "+1", "-1", "@a", "\t=1", " =1", "'quoted", "'=1", "NA", "007", "", " "),
    *('a,"b"', "two\nlines", "carriage\r=1", "Zürich 病院"),
)


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr("fedsim.results.report.write_report", lambda run: None)

    def run(settings, **objects):
        *clients, test = datasets([20, 20, 30])
        experiment = fedsim.Experiment(rounds=2, device="cpu").updated(settings)
        fedsim.simulate(
            experiment, clients=clients, test=test, out=tmp_path / "run", verbose=False, **objects
        )
        return fedsim.load_run(tmp_path / "run"), test.tensors

    return run


def assert_is_the_trained_model(model, run, test):
    assert not any(module.training for module in model.modules())
    loss = F.cross_entropy(model(test[0]), test[1]).item()
    assert loss == pytest.approx(run.summary["test_loss"], rel=1e-5)


def test_a_built_in_model_is_rebuilt_without_touching_the_global_generator(train):
    run, test = train({"model.hidden": [5, 4]})
    before = torch.get_rng_state()
    assert_is_the_trained_model(run.model(), run, test)
    assert torch.get_rng_state().equal(before)


def test_a_model_from_python_needs_its_factory(train):
    run, test = train({}, model=small_mlp)
    assert_is_the_trained_model(run.model(small_mlp), run, test)
    for factory, message in [
        (None, "Pass its factory"),
        (small_mlp(), "function or class"),
        (lambda: torch.nn.Linear(6, 3), "does not fit the run's saved weights.*Missing key"),
    ]:
        with pytest.raises(InputError, match=message):
            run.model(factory)


def test_a_file_runs_only_when_asked(train, tmp_path):
    code, mark = tmp_path / "net.py", tmp_path / "ran"
    code.write_text(
        f"import torch\nopen({str(mark)!r}, 'w').close()\n"
        "def make(input_shape, num_outputs, bias=True):\n"
        "    return torch.nn.Linear(*input_shape, num_outputs, bias)\n"
    )
    run, test = train({"model": {"name": f"{code}:make", "bias": False}})
    mark.unlink()
    with pytest.raises(InputError, match="run_code=True"):
        run.model()
    assert not mark.exists()
    assert_is_the_trained_model(run.model(run_code=True), run, test)


@pytest.mark.parametrize(("method", "warns"), [(FedPer(), True), (FedEM(components=2), False)])
def test_a_shared_model_with_untrained_layers_comes_with_a_warning(train, caplog, method, warns):
    run, _ = train({"model.hidden": [4]}, method=method)
    run.model()
    assert ("never trained. Pass client=" in caplog.text) == warns


@pytest.mark.parametrize(
    "wrap",
    [
        lambda scores: {"hidden": scores[:, :1], "logits": scores},
        lambda scores: (scores, None),
        lambda scores: scores[:, 0],  # one logit, for two classes
        lambda scores: scores[:, :1],
    ],
    ids=["dict", "tuple", "flat logit", "logit"],
)
def test_a_mixture_of_models_whose_output_is_not_plain_scores(tmp_path, monkeypatch, wrap):
    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(4, 2)

        def forward(self, x):
            return wrap(super().forward(x))

    monkeypatch.setattr("fedsim.results.report.write_report", lambda run: None)
    x = torch.randn(30, 4, generator=torch.Generator().manual_seed(0))
    rows = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
    run = fedsim.simulate(
        fedsim.Experiment(rounds=1, device="cpu", engine="loop"),
        **{"model": Net, "method": FedEM(components=2), "clients": [rows], "test": [rows]},
        **{"out": tmp_path / "run", "verbose": False},
    )
    assert_is_the_trained_model(run.model(Net, client=0), run, rows.tensors)


def test_a_clients_own_entries_replace_the_shared_ones(train):
    run, _ = train({"model": "linear"})
    with pytest.raises(InputError, match="no personal models"):
        run.model(client=0)

    names = ["north", *(f"site {number}" for number in range(1, 11))]
    (run.path / "classes.csv").write_text("\n".join(["client", *names]))
    own = {"1/fc1.bias": torch.ones(3), "10/fc1.weight": torch.zeros(3, 6)}
    safetensors.torch.save_file(own, run.path / "clients.safetensors")
    run, shared = fedsim.load_run(run.path), run.state_dict()
    for client in (1, "site 1", np.int64(1)):
        expected = shared | {"fc1.bias": torch.ones(3)}
        torch.testing.assert_close(run.model(client=client).state_dict(), expected)
    torch.testing.assert_close(run.state_dict(client="north"), shared)
    for client, message in [("nort", "Did you mean 'north'"), (11, "0 to 10"), (-1, "0 to 10")]:
        with pytest.raises(InputError, match=message):
            run.state_dict(client=client)


@pytest.mark.parametrize("target", [Target.of_classes(("=a", "b", "c")), Target("number", 1)])
def test_names_are_no_formulas_and_come_back_unchanged(tmp_path, target):
    data = client_data([2] * len(NAMES))
    federation = replace(Federation(data, None, None, target, ""), client_names=NAMES)
    write_run(tmp_path)
    outputs.write_data_files(tmp_path, federation)
    outputs.write_clients(tmp_path, federation, None, {"rounds": 1})

    run = fedsim.load_run(tmp_path)
    assert tuple(run.clients["client"]) == tuple(run.classes["client"]) == NAMES
    for name in ("clients.csv", "classes.csv"):
        with (tmp_path / name).open(newline="", encoding="utf-8") as file:
            cells = [cell for row in csv.reader(file) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]


def test_the_summary_records_what_the_model_maps(train):
    run, _ = train({})
    summary = json.loads((run.path / "summary.json").read_text())
    assert summary["input_shape"] == [6]
    assert (summary["target"]["kind"], summary["target"]["outputs"]) == ("class", 3)


def test_a_resumed_table_keeps_its_columns(tmp_path):
    table = GrowingTable(tmp_path / "rounds.csv")
    table.append({"round": 1, "seconds": 5})
    GrowingTable(tmp_path / "rounds.csv", table.mark).append({"round": 2, "f1": 0, "seconds": 6})
    assert (tmp_path / "rounds.csv").read_text() == "round,seconds\n1,5\n2,6\n"


@pytest.mark.parametrize(
    ("settings", "objects"),
    [
        ({"client.method": {"name": "FedEM", "components": 2}}, {}),
        ({}, {"method": FedEM(components=2)}),
        ({"baseline": "alone"}, {}),
    ],
)
def test_a_personal_model_gives_its_clients_score(tmp_path, monkeypatch, settings, objects):
    monkeypatch.setattr("fedsim.results.report.write_report", lambda run: None)
    north, south, *tests = datasets([20, 25, 9, 12])
    run = fedsim.simulate(
        fedsim.Experiment(rounds=2, device="cpu", model="linear").updated(settings),
        clients={"north": north, "=south": south},
        test=dict(zip(["north", "=south"], tests, strict=True)),
        out=tmp_path / "run",
        verbose=False,
        **objects,
    )
    for client, test in zip(run.clients.itertuples(), tests, strict=True):
        x, y = test.tensors
        own, shared = (F.cross_entropy(run.model(client=c)(x), y) for c in (client.client, None))
        assert own.item() == pytest.approx(client.test_loss, rel=1e-5)
        assert own != shared
