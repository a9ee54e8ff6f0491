"""What a run starts from, and what it learns from its rows, is part of the mechanism."""

import copy
import json

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvgM
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import fedsim
from fedsim.callbacks import KeepBest
from fedsim.data.tables.column_types import read_column
from fedsim.data.tables.formats import read_table
from fedsim.data.tables.settings import TableSettings
from fedsim.data.tables.table import Notes
from fedsim.errors import InputError
from fedsim.optim import PrivateOptimizer
from fedsim.vmap import inspection, rules
from tests.support import CLASSES, CRITERION, datasets, small_mlp

pytestmark = pytest.mark.usefixtures("no_report")

NOISY = {"level": "sample", "noise_multiplier": 1.0, "clip": 0.01}
SECURE = NOISY | {"secure": True}


@pytest.fixture
def simulate(tmp_path):
    def run(settings, **objects):
        experiment = fedsim.Experiment(rounds=2, device="cpu", model="linear").updated(settings)
        objects = objects if "data" in settings else {"clients": datasets([30] * 3)} | objects
        out = tmp_path / f"run-{len([*tmp_path.glob('run-*')])}"
        return fedsim.simulate(experiment, out=out, verbose=False, **objects)

    return run


# The user's objects


@pytest.mark.parametrize("is_large", [False, True])
def test_no_run_changes_the_module_that_a_factory_hands_out(is_large, simulate, monkeypatch):
    monkeypatch.setattr(inspection, "_LARGEST_COPIED", 0 if is_large else 2**24)
    body = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6), nn.BatchNorm1d(6))
    before = copy.deepcopy(body.state_dict())
    run = simulate({}, model=lambda: nn.Sequential(body, nn.Linear(6, CLASSES)))
    torch.testing.assert_close(body.state_dict(), before, atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in body.parameters())
    assert not run.state_dict()["0.1.weight"].equal(before["1.weight"])


def test_a_private_arm_starts_where_it_would_alone(simulate, tmp_path, monkeypatch):
    monkeypatch.setattr("fedsim.comparison.api.write_outputs", lambda comparison: None)
    pretrained, strategy = nn.Linear(6, CLASSES), FedAvgM(server_momentum=0.9)
    objects = {"model": lambda: pretrained, "clients": datasets([30] * 3)}
    alone = simulate({"privacy": NOISY}, **objects, strategy=lambda: copy.deepcopy(strategy))
    experiment = fedsim.Experiment(rounds=2, device="cpu", privacy=NOISY)
    objects |= {"strategy": lambda: strategy, "out": tmp_path / "arms"}
    *_, private = fedsim.compare(experiment, seeds=1, verbose=False, **objects).runs.values()
    torch.testing.assert_close(private[0].state_dict(), alone.state_dict(), atol=0, rtol=0)


def test_a_strategy_that_holds_another_runs_arrays_is_refused(simulate, tmp_path):
    strategy = FedAvgM(server_momentum=0.9)
    simulate({}, strategy=lambda: strategy)
    with pytest.raises(InputError, match="FedAvgM still holds arrays from another run"):
        simulate({"privacy": NOISY}, strategy=lambda: strategy)
    objects = {"clients": datasets([30] * 3), "strategy": lambda: strategy}
    with pytest.raises(InputError, match="FedAvgM still holds arrays from another run"):
        fedsim.compare(fedsim.Experiment(privacy=NOISY), out=tmp_path / "arms", **objects)


def test_keep_best_does_not_bring_back_another_runs_model(simulate):
    *clients, test = datasets([30] * 4)
    objects, keeper = {"clients": clients, "test": test}, KeepBest("test_loss")
    simulate({"client.optimizer.lr": 1.0}, callbacks=[keeper], **objects)
    reused = simulate({"privacy": NOISY}, callbacks=[keeper], **objects)
    fresh = simulate({"privacy": NOISY}, callbacks=[KeepBest("test_loss")], **objects)
    torch.testing.assert_close(reused.state_dict(), fresh.state_dict(), atol=0, rtol=0)


# Models


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_a_compiled_model_trains_as_its_eager_twin(engine, simulate):
    settings = {"privacy": NOISY | {"clip": 0.3}, "engine": engine, "data.test_fraction": 0}
    eager = simulate(settings, model=small_mlp).state_dict()
    compiled = simulate(settings, model=lambda: torch.compile(small_mlp(), backend="aot_eager"))
    torch.testing.assert_close({n: compiled.state_dict()[f"_orig_mod.{n}"] for n in eager}, eager)


def test_so_does_it_in_a_learner():
    def gradient(model):
        optimizer = PrivateOptimizer(torch.optim.SGD(model.parameters(), lr=0), 0.3, 8)
        learner = fedsim.Learner(model, CRITERION, None, "cpu", optimizer)
        learner.fit_batch(batch, dp_noise=torch.zeros(learner.model_dim))
        return learner.get_grad_tensor()

    model, batch = small_mlp(), datasets([8])[0].tensors
    torch.testing.assert_close(gradient(torch.compile(model, backend="aot_eager")), gradient(model))


def test_any_model_that_one_pass_gets_wrong_is_refused(simulate, monkeypatch):
    monkeypatch.setattr("fedsim.dpsgd.ghost_hooks.Hook.gradients", lambda *_: None)
    with pytest.raises(InputError, match="differed from those of one example at a time"):
        simulate({"privacy": NOISY}, model=small_mlp)


def test_a_rule_that_mixes_clients_is_found_in_a_random_model_too(simulate, monkeypatch):
    class Random(nn.Linear):
        def forward(self, x):
            return super().forward(torch.sin(x + torch.rand_like(x)))

    mixing = {torch.sin: lambda lanes, x: lanes.stacked(lambda s: s - s.mean(dim=0), x)}
    settings, objects = {"engine": "batched"}, {"model": lambda: Random(6, CLASSES)}
    assert simulate(settings, **objects).is_complete
    monkeypatch.setitem(rules.USER_RULES, torch.sin, mixing[torch.sin])
    with pytest.raises(InputError, match="one client's rows changed another's result"):
        simulate(settings, **objects)


def test_a_held_out_row_that_raises_does_not_stop_a_private_run(simulate, caplog):
    def model():
        return nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(4, 2))

    own, held = (TensorDataset(torch.full((8, 2), id), torch.arange(8) % 2) for id in (1, 9))
    settings = {"privacy": NOISY, "server.evaluate_every": 1}
    run = simulate(settings, model=model, clients=[own], test=[held])
    assert (run.summary["status"], run.summary["rounds"]) == ("finished", 2)
    assert "The test rows are not scored: IndexError" in caplog.text
    with pytest.raises(IndexError):  # a public set's fault is the user's to know of
        simulate(settings, model=model, clients=[own], test=held)


# What is learnt from the rows


def test_secure_noise_needs_the_number_of_classes(simulate):
    with pytest.raises(InputError, match=r"data\.num_classes: .* counted from private labels"):
        simulate({"privacy": SECURE})
    assert simulate({"privacy": SECURE, "data.num_classes": 5}).summary["target"]["outputs"] == 5


def test_and_their_names_if_labels_are_names(simulate, tmp_path):
    np.savez(tmp_path / "rows.npz", x=np.random.rand(40, 3), y=np.array(["no", "yes"] * 20))
    settings = {"privacy": SECURE, "data": {"source": str(tmp_path / "rows.npz"), "clients": 2}}
    with pytest.raises(InputError, match=r"data\.classes: .* those that the private rows name"):
        simulate(settings)
    run = simulate(settings | {"data.classes": ["yes", "maybe", "no"]})
    assert run.summary["target"]["classes"] == ["yes", "maybe", "no"]
    assert run.classes.drop(columns="client").sum().gt(0).tolist() == [True, False, True]
    with pytest.raises(InputError, match=r"labels that data\.classes lacks: 'no'"):
        simulate(settings | {"data.classes": ["yes", "maybe"]})


def test_one_image_in_colour_may_not_decide_the_channels(simulate, tmp_path):
    for number in range(12):
        (folder := tmp_path / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L" if number else "RGB", (2, 2), number).save(folder / f"{number}.png")
    data = {"source": str(tmp_path / "images"), "clients": 2, "classes": ["a", "b"]}
    with pytest.raises(InputError, match="some images are grey and some in colour"):
        simulate({"privacy": SECURE, "data": data})


@pytest.mark.parametrize(
    ("cell", "cause", "keys"),
    [
        ({"dose": "1,5"}, "data.decimal: the decimal mark", {"decimal": ","}),
        ({"day": "13/01/2024"}, "data.day_first: the order of day and month", {"day_first": True}),
        ({"note": "é"}, "partly UTF-8", None),
        ({"dose": "7"}, "the unit of 'dose'", None),
    ],
)
def test_a_cell_that_would_decide_how_others_are_read_is_refused_if_secure_and_else_warned_of(
    cell, cause, keys, simulate, tmp_path, caplog
):
    unit = " kg" * ("unit" in cause)
    rows = [{"dose": f"{n}{unit}", "day": "2024-02-01", "note": "ü", "y": n % 2} for n in range(30)]
    lines = [";".join(map(str, row.values())) + "\n" for row in [*rows, rows[0] | cell]]
    content = "".join(["dose;day;note;y\n", *lines[:-1]]).encode() + lines[-1].encode(
        "latin-1" if "note" in cell else "utf-8"
    )
    (tmp_path / "rows.csv").write_bytes(content)
    features = [{"name": "dose", "type": "number"}, {"name": "day", "type": "date", "shift": 19723}]
    label = {"name": "y", "type": "category", "categories": ["0", "1"]}
    (tmp_path / "schema.json").write_text(
        json.dumps({"format": 1, "label": label, "features": features})
    )
    data = {
        "source": str(tmp_path / "rows.csv"),
        "schema": str(tmp_path / "schema.json"),
        "clients": 1,
    }

    with pytest.raises(InputError, match=cause):
        simulate({"privacy": SECURE, "data": data})
    assert simulate({"privacy": NOISY, "data": data}).is_complete and cause in caplog.text
    assert not keys or simulate({"privacy": SECURE, "data": data | keys}).is_complete


@pytest.fixture
def table(simulate, tmp_path):
    """A secure run on these lines, of which none is held out."""
    label = {"name": "y", "type": "category", "categories": ["n", "y", "2"]}
    features = [{"name": name, "type": "number", "flag_missing": True} for name in "ab"]
    file, schema = tmp_path / "rows.csv", tmp_path / "schema.json"
    schema.write_text(json.dumps({"format": 1, "label": label, "features": features}))

    def run(lines, **keys):
        file.write_text("\n".join(["note;a;b;y", *lines]))
        data = {"source": str(file), "schema": str(schema), "clients": 1, "test_fraction": 0}
        return simulate({"privacy": SECURE, "data": data | keys})

    return run


ROWS = [f"none;{n};{n % 7};{'ny'[n % 2]}" for n in range(30)]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([*ROWS, "Total;61;3;2"], "line 32 has a label"),
        (["none;unknown;unknown;y", *ROWS], "line 2 has a label"),
        (['"dizzy;1;1;y', *ROWS[:9], 'scar of 2";1;1;y', *ROWS], "line 2 joins whole lines"),
    ],
)
def test_so_is_a_row_that_other_rows_would_have_left_out(lines, cause, table):
    with pytest.raises(InputError, match=cause):
        table(lines)


def test_but_not_lines_that_are_no_data_in_any_place(table):
    lines = [";kg;cm;", *ROWS, '"two\nlines";1;1;y', "Total;435;87;15", "Source: the registry;;;"]
    assert table(lines).summary["train_examples"] == 31


@pytest.mark.parametrize("last", ["2,5", "unknown"])
def test_a_missing_code_with_a_decimal_comma_holds_with_or_without_a_word_beside_it(last, tmp_path):
    (file := tmp_path / "rows.csv").write_text(f"a;y\n1,5;0\n-99,9;1\n3,5;0\n{last};1\n")
    settings = TableSettings(label="y", decimal=",", missing=["-99,9"])
    read = read_column(read_table(file, [], settings, Notes()), "a", "number", settings, Notes())
    np.testing.assert_equal(read[:3], [1.5, np.nan, 3.5])


def test_secure_dropouts_follow_no_clients_number_and_hostile_clients_are_refused(simulate):
    privacy, data = SECURE | {"level": "client"}, {"data.num_classes": CLASSES}
    settings = {"privacy": privacy, "faults.dropout": 0.5, "rounds": 25, **data}
    one, other = (simulate(settings).rounds["dropped"].tolist() for _ in range(2))
    assert one != other
    with pytest.raises(InputError, match=r"faults\.hostile"):
        simulate({"privacy": privacy, "faults.hostile": 0.5, **data})
