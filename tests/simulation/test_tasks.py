"""Multi-label, per-pixel, image and one-score tasks, against plain torch and scikit-learn."""

import csv
import io
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics
from torch import nn
from torch.utils.data import Dataset, TensorDataset, default_collate
from typer.testing import CliRunner

import fedsim
from fedsim.cli import app
from fedsim.errors import InputError
from fedsim.evaluation.metrics import combine
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import prepare

SIZES = (9, 6, 12, 30)  # the last is the test set


def tagged(size, dtype=torch.float32):
    x = torch.randn(size, 6)
    return TensorDataset(x, (x[:, :4] > 0.3).to(dtype))


def masked(size):
    x = torch.randn(size, 2, 4, 5)
    y = (x > 0).sum(dim=1)
    return TensorDataset(x, y.masked_fill(torch.rand(y.shape) < 0.2, 255).byte())


def outlined(size):
    x = torch.randn(size, 2, 4, 5)
    return TensorDataset(x, (x[:, :1] > 0).float())


def noisy(size):
    y = torch.rand(size, 2, 4, 5)
    return TensorDataset(y + 0.1 * torch.randn_like(y), y)


def signed(size):
    x = torch.randn(size, 6)
    return TensorDataset(x, (x[:, 0] > 0).long())


def summed(size):
    x = torch.randn(size, 6)
    return TensorDataset(x, x.sum(dim=1))


def stepwise(size):
    x = torch.randn(size, 2, 5)
    return TensorDataset(x, (x > 0).sum(dim=1))


def flat():
    return nn.Sequential(nn.Linear(6, 1), nn.Flatten(0))


def by_pixel(scores, y):
    pairs = zip(scores.split(1), y.long().split(1), strict=True)
    return torch.stack([F.cross_entropy(*pair, ignore_index=255) for pair in pairs]).mean()


def binary(scores, y):
    return F.binary_cross_entropy_with_logits(scores, y.float())


CASES = {
    "multi-label": (lambda: nn.Linear(6, 4), tagged, binary),
    "multi-label integers": (lambda: nn.Linear(6, 4), lambda n: tagged(n, torch.uint8), binary),
    "masks": (lambda: nn.Conv2d(2, 3, 3, padding=1), masked, by_pixel),
    "float masks": (lambda: nn.Conv2d(2, 1, 1), outlined, binary),
    "images": (lambda: nn.Conv2d(2, 2, 1), noisy, F.mse_loss),
    "one score": (flat, signed, binary),
    "one number": (flat, summed, F.mse_loss),
    "classes before tokens": (lambda: nn.Conv1d(2, 3, 1), stepwise, F.cross_entropy),
}


@pytest.fixture
def train(quick):
    def run(case, settings=None, **objects):
        """The run, the model that it started from, the training rows and the test rows."""
        make, rows, _ = CASES[case]

        def seeded():
            torch.manual_seed(1)
            return make()

        *clients, test = map(rows, SIZES)
        settings = {"rounds": 2, "client.batch_size": 12, "client.optimizer.lr": 0.5} | (
            settings or {}
        )
        run = quick(settings, model=seeded, clients=clients, test=test, **objects)
        return run, seeded(), [row for client in clients for row in client], test.tensors

    return run


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("case", CASES)
def test_full_batches_equal_gradient_descent_on_the_usual_loss(train, case, engine):
    run, model, rows, _ = train(case, {"engine": engine})
    (x, y), optimizer = default_collate(rows), torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        CASES[case][2](model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(run.state_dict(), dict(model.state_dict()))


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("case", CASES)
def test_the_sample_level_clips_each_row_as_one(train, case, engine):
    privacy = {"level": "sample", "noise_multiplier": 0.0, "clip": 0.1}
    run, model, rows, _ = train(case, {"engine": engine, "rounds": 1, "privacy": privacy})
    steps = []
    for x, y in (default_collate([row]) for row in rows):
        slopes = torch.autograd.grad(CASES[case][2](model(x), y), [*model.parameters()])
        gradient = nn.utils.parameters_to_vector(slopes)
        steps.append(gradient * (0.1 / gradient.norm()).clamp(max=1))
    end = nn.utils.parameters_to_vector(model.parameters()) - 0.5 * torch.stack(steps).mean(dim=0)
    torch.testing.assert_close(nn.utils.parameters_to_vector(run.state_dict().values()), end)


def scored(train, case, **objects):
    run, _, _, (x, y) = train(case, **objects)
    scores = {k.removeprefix("test_"): v for k, v in run.summary.items() if k.startswith("test_")}
    del scores["examples"]
    return scores, run.model(CASES[case][0])(x).detach(), y


def test_multi_label_metrics_are_scikit_learns(train):
    found, scores, y = scored(train, "multi-label")
    assert found == pytest.approx(
        {
            "loss": binary(scores, y).item(),
            "accuracy": 1 - metrics.hamming_loss(y, scores > 0),
            "exact_match": metrics.accuracy_score(y, scores > 0),
            "auc": metrics.roc_auc_score(y, scores),
            "f1": metrics.f1_score(y, scores > 0, average="macro"),
            "micro_f1": metrics.f1_score(y, scores > 0, average="micro"),
        }
    )


@pytest.mark.parametrize("case", ["masks", "float masks"])
def test_so_are_those_of_pixels(train, case):
    found, scores, y = scored(train, case)
    if case == "masks":
        loss = F.cross_entropy(scores, y.long(), ignore_index=255)
        pair, average = (y[y != 255], scores.argmax(dim=1)[y != 255]), "macro"
    else:
        loss, pair, average = binary(scores, y), (y.flatten(), scores.flatten() > 0), "binary"
    assert found == pytest.approx(
        {
            "loss": loss.item(),
            "accuracy": metrics.accuracy_score(*pair),
            "iou": metrics.jaccard_score(*pair, average=average),
            "dice": metrics.f1_score(*pair, average=average),
        }
    )


def test_images_get_rmse_and_psnr(train):
    found, images, y = scored(train, "images")
    errors = [
        metrics.mean_squared_error(a.flatten(), b.flatten()) for a, b in zip(y, images, strict=True)
    ]
    assert found["rmse"] == pytest.approx(np.sqrt(np.mean(errors)))
    assert found["psnr"] == pytest.approx(np.mean(10 * np.log10(1 / np.array(errors))))


def test_one_score_goes_to_a_binary_loss_as_it_is(train):
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0), reduction="none")
    found, scores, y = scored(train, "one score", loss=loss)
    assert found["loss"] == pytest.approx(loss(scores, y.float()).mean().item())
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(y, scores))
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(y, scores > 0))


def test_perplexity_is_of_the_cross_entropy_whatever_the_loss(train):
    found, scores, y = scored(train, "classes before tokens", loss=lambda p, y: p.square().mean(2))
    assert found["perplexity"] == pytest.approx(F.cross_entropy(scores, y).exp().item())


@pytest.mark.parametrize("case", ["multi-label", "masks", "images", "classes before tokens"])
def test_each_clients_metrics_are_those_of_its_rows_and_a_sites_totals_give_them(case):
    make, rows, _ = CASES[case]
    clients, tests = [rows(20), rows(20)], [rows(30), rows(25)]

    def scores(test):
        setup = prepare(fedsim.Experiment(device="cpu"), Objects(make, clients, test))
        return setup.evaluator.score(0, setup.server.state)["test"]

    both, second = scores(tests), scores(tests[1])
    own = {name: values[1] for name, values in both.by_client().items()}
    assert own == pytest.approx(second.overall(), nan_ok=True)
    combined = combine([scores(tests[0]).totals(), second.totals()], both.objective)
    exact = {"auc": 0}  # it counts only the pairs within a site
    assert combined | exact == pytest.approx(both.overall() | exact, nan_ok=True)


def test_masks_that_are_read_on_demand_train_alike(quick):
    class Lazy(Dataset):
        def __init__(self, rows):
            self.rows = rows

        def __len__(self):
            return len(self.rows)

        def __getitem__(self, row):
            return self.rows[row]

    *clients, test = map(masked, SIZES)
    given = {"model": CASES["masks"][0], "test": test}
    lazy = quick(out="lazy", clients=[*map(Lazy, clients)], **given)
    torch.testing.assert_close(lazy.state_dict(), quick(clients=clients, **given).state_dict())


def test_the_task_can_be_set_and_a_stored_run_keeps_its_own(quick, monkeypatch):
    given = {"model": CASES["multi-label"][0], "clients": [tagged(40), tagged(40)]}
    numbers = quick({"data.task": "regression"}, out="set", **given)
    assert numbers.summary["target"]["kind"] == "number"
    with monkeypatch.context() as patch:  # as before there were multi-label tasks
        patch.setattr("fedsim.preparation.data.with_task", lambda source, *_: source)
        quick({"rounds": 2}, **given)
    torch.testing.assert_close(quick(resume=True, **given).state_dict(), numbers.state_dict())


def test_dirichlet_skews_multi_label_rows_by_their_first_label():
    data = {"partition": "dirichlet", "alpha": 0.01, "clients": 5, "test_fraction": 0}
    federation = prepare(
        fedsim.Experiment(device="cpu", data=data, model="linear"), Objects(clients=[tagged(500)])
    ).federation.train
    shares = [federation.read(federation.rows_of(c))[1][:, 0].sum() for c in range(5)]
    assert max(shares) > 0.9 * sum(shares)


SECURE = {"privacy": {"level": "sample", "noise_multiplier": 1.0, "secure": True}}


@pytest.mark.parametrize(
    ("case", "settings", "objects", "message"),
    [
        ("multi-label", SECURE, {}, r"data\.task: .* guessed from private labels"),
        ("multi-label", {}, {"loss": nn.BCELoss(reduction="none")}, "BCEWithLogitsLoss"),
        ("one number", {"data.task": "multi-label"}, {}, "a vector of 0 and 1"),
        ("images", {"data.task": "segmentation"}, {}, "a mask of integers"),
        ("masks", {"data.augment": ["flip"]}, {}, "moves the inputs and not the labels"),
        ("masks", {"data.partition": "dirichlet"}, {}, "one for each pixel"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cure(train, case, settings, objects, message):
    with pytest.raises(InputError, match=message):
        train(case, settings, **objects)


def test_so_is_a_sigmoid_before_a_loss_on_logits(quick):
    with pytest.raises(InputError, match="ends in a sigmoid"):
        quick(model=lambda: nn.Sequential(nn.Linear(6, 4), nn.Sigmoid()), clients=[tagged(40)])


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("case", ["multi-label integers", "images", "masks", "one score"])
def test_from_an_npz_file_to_predictions(case, tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    x, y = CASES[case][1](80).tensors
    np.savez("rows.npz", x=x, y=y)
    (tmp_path / "net.py").write_text(f"from {__name__} import CASES\nmake = CASES[{case!r}][0]\n")
    if case in ("masks", "one score"):
        text = '[data]\nsource = "rows.npz"\n[model]\nname = "net.py:make"\n'
        (tmp_path / "rows.toml").write_text(text)
    else:
        command("init", "rows.npz")
    command("run", "rows.toml", "--set", "rounds=2", "--out", "run")
    printed = command("predict", "run", "rows.npz", "--run-code")
    table = list(csv.DictReader(io.StringIO(printed.removeprefix("\ufeff"))))
    outputs = fedsim.load_run("run").model(run_code=True)(x).detach()

    def numbers(start):
        return torch.tensor([[float(row[k]) for k in row if k.startswith(start)] for row in table])

    if case == "images":
        torch.testing.assert_close(numbers("prediction/"), outputs.flatten(1))
    elif case == "masks":
        assert [json.loads(row["prediction"]) for row in table] == outputs.argmax(dim=1).tolist()
    elif case == "one score":
        torch.testing.assert_close(numbers("probability/1")[:, 0], outputs.sigmoid())
    else:
        torch.testing.assert_close(numbers("probability/"), outputs.sigmoid())
        chosen = [json.loads(row["prediction"]) for row in table]
        assert chosen == [row.nonzero()[:, 0].tolist() for row in outputs > 0]
