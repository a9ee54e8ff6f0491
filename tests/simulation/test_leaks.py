"""Ways round the mechanism, by which private rows could reach a release."""

import json
import logging

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

import fedsim
from fedsim.errors import InputError, RunError
from fedsim.extend import Method
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import prepare
from tests.support import CLASSES, datasets, small_mlp

NOISY = {"level": "client", "noise_multiplier": 1.0}


def prepared(settings, **objects):
    experiment = fedsim.Experiment().updated({"rounds": 1, "engine": "loop"} | settings)
    return prepare(experiment, Objects(**objects))


def write_table(path, sites="AB"):
    rows = (f"{sites[n % 2]},{n / 7},{'ny'[n % 3 == 0]}\n" for n in range(40))
    path.write_text("site,x,y\n" + "".join(rows))
    return str(path)


@pytest.fixture
def table(tmp_path):
    return {"source": write_table(tmp_path / "own.csv"), "label": "y", "client_column": "site"}


@pytest.mark.parametrize("key", ["data.schema", "data.normalize"])
def test_what_is_learnt_from_rows_is_refused_if_secure_and_else_warned_of(
    key, table, tmp_path, caplog
):
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps(prepared({"data": table}).federation.schema))
    public = table | {"schema": str(schema)}
    prepared({"data": public, "privacy": NOISY | {"secure": True}})
    assert "private rows" not in caplog.text

    data = table if key == "data.schema" else public | {"normalize": True}
    with pytest.raises(InputError, match=f"^{key}: .* private rows"):
        prepared({"data": data, "privacy": NOISY | {"secure": True}})
    prepared({"data": data, "privacy": NOISY})
    assert [level for _, level, text in caplog.record_tuples if key in text] == [logging.WARNING]


def test_hooks_see_no_score_of_the_clients_own_test_sets(quick):
    seen = []

    class Spy:
        def on_round_end(self, context):
            seen.append("test_loss" in context.metrics)

    own = datasets([4] * 5, seed=1)
    for out, test in {"shared": own[0], "own": own, "strangers": {"x": own[0]}}.items():
        run = quick({"rounds": 1, "privacy": NOISY}, test=test, callbacks=[Spy()], out=out)
    assert seen == [True, False, True]
    assert "classes and scaling are public" in run.summary["privacy"]["guarantee"]["Assumes"]


@pytest.mark.parametrize("partition", ["natural", "iid"])
def test_a_table_that_names_a_client_picks_no_model(partition, table, tmp_path):
    def pick_by(sites):
        data = table | {"validation": write_table(tmp_path / "held.csv", sites)}
        best = [{"name": "KeepBest", "monitor": "validation_loss"}]
        settings = {"data": data | {"partition": partition}, "server.callbacks": best}
        return prepared(settings | {"privacy": NOISY}).federation

    assert pick_by("CD").public == {"validation"}
    with pytest.raises(InputError, match="nothing may pick the model by it"):
        pick_by("CB")


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.ones(CLASSES))

    def forward(self, prediction, y):
        self.counts += torch.bincount(y, minlength=CLASSES)
        return nn.functional.cross_entropy(prediction + self.counts.log(), y, reduction="none")


@pytest.mark.parametrize("level", ["sample", "client", "local"])
@pytest.mark.parametrize("what", ["loss", "metric"])
def test_a_loss_or_metric_with_a_memory_is_refused(what, level):
    settings, given = {"privacy": NOISY | {"level": level}}, {"clients": datasets([9, 9])}
    with pytest.raises(InputError, match=f"model.{what}: it writes to its buffer 'counts'"):
        prepared(settings, **given, **{what: Counting()})
    weighted = nn.CrossEntropyLoss(torch.ones(CLASSES), reduction="none")
    assert prepared(settings, **given, **{what: weighted}).privacy.level == level


def partly_frozen():
    model = small_mlp()
    nn.init.constant_(model[0].requires_grad_(False).weight, 0.25)
    return model


class Thawing:
    def on_fit_begin(self, context):
        layer = context.model[0].requires_grad_(True)
        context.optimizers["default"].add_param_group({"params": list(layer.parameters())})


class ThawingForAWhile(Thawing):
    def on_fit_end(self, context):
        context.model[0].requires_grad_(False)


class Writing:
    def on_fit_end(self, context):
        context.model[0].weight.data += 1
        raise ValueError("a failure does not hide it")


class Reaching(Method):
    def server_model(self, make_model):
        self.model = make_model()
        return self.model

    def fit(self, client):
        self.model[0].weight.data += client.examples
        return (yield from super().fit(client))


@pytest.mark.parametrize("privacy", [None, NOISY])
@pytest.mark.parametrize("culprit", [Thawing, ThawingForAWhile, Writing, Reaching])
def test_a_change_to_a_frozen_layer_ends_the_run_and_is_not_saved(
    culprit, privacy, quick, tmp_path
):
    given = {"method": culprit()} if culprit is Reaching else {"client_callbacks": [culprit()]}
    with pytest.raises(RunError, match=r"unfroze the frozen parameter '0\.weight'"):
        quick({"privacy": privacy}, model=partly_frozen, **given)
    assert (fedsim.load_run(tmp_path / "run").state_dict()["0.weight"] == 0.25).all()


def test_a_callback_that_leaves_frozen_layers_alone_may_run(quick):
    settings = {
        "rounds": 1,
        "client.callbacks": [{"name": "EarlyStopping", "monitor": "train_loss"}],
    }
    assert quick(settings, model=partly_frozen).rounds["clients"].tolist() == [5]


def test_the_description_counts_what_trains():
    clients = datasets([9, 9])
    assert "163 parameters; " in prepared({}, model=small_mlp, clients=clients).describe()
    frozen = prepared({}, model=partly_frozen, clients=clients)
    assert "163 parameters, 51 of them trainable; " in frozen.describe()


class Spoiling(Dataset):
    """Row 7 goes bad once the run has begun."""

    def __init__(self, rows, fault):
        self.rows, self.fault, self.is_spoilt = rows, fault, False

    def on_fit_begin(self, context):
        self.is_spoilt = True

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        x, y = self.rows[row]
        return self.fault(x) if self.is_spoilt and row == 7 else x, y


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("batch_size", [1, 4])  # at 1, some batches are empty
@pytest.mark.parametrize("fault", [lambda x: x * torch.nan, lambda x: x[99]])
def test_a_bad_row_counts_as_one_of_weight_zero(fault, batch_size, engine, quick, caplog):
    settings = {
        "rounds": 3,
        "engine": engine,
        "client.batch_size": batch_size,
        "data.test_fraction": 0.0,
        "privacy": NOISY | {"level": "sample"},
    }
    first, second = datasets([8, 6])
    weights = [[1] * 7 + [0], [1] * 6]
    expected = quick(settings, clients=[first, second], sample_weights=weights, out="weighted")
    spoilt = Spoiling(first, fault)
    run = quick(settings, clients=[spoilt, second], callbacks=[spoilt])
    assert run.rounds["failed"].sum() == 0
    assert "rows raised, and count as zero" in caplog.text
    torch.testing.assert_close(run.state_dict(), expected.state_dict())
