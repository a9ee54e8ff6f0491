"""What a device may raise, and what must never reach it."""

import logging

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import fedsim
from fedsim.data.token_ids import Lookups
from fedsim.device_errors import is_device_error, is_out_of_memory
from fedsim.errors import InputError, RunError
from fedsim.extend import Method
from tests.devices.pretend_device import pretend_device
from tests.support import CLASSES, datasets, small_mlp

pytestmark = pytest.mark.usefixtures("no_report")

AcceleratorError = getattr(torch, "AcceleratorError", RuntimeError)  # from torch 2.8
ASSERTION = AcceleratorError("CUDA error: device-side assert triggered")
OUT_OF_MEMORY = [
    AcceleratorError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("GET was unable to find an engine to execute this computation"),
]


def simulate(folder, settings, **objects):
    base = fedsim.Experiment(rounds=2, device="cpu", data={"test_fraction": 0})
    return fedsim.simulate(base.updated(settings), out=folder, verbose=False, **objects)


@pytest.mark.parametrize("error", OUT_OF_MEMORY, ids=str)
def test_each_form_of_running_out_of_memory_is_known(error):
    assert is_out_of_memory(error)


@pytest.mark.parametrize("error", [RuntimeError("size mismatch"), ValueError("out of memory")])
def test_a_models_own_error_is_not_the_devices(error):
    assert not is_device_error(error)


class Asking(Method):
    def fit(self, client):
        client.losses(client.received)
        return super().fit(client)


@pytest.mark.parametrize("error", [OUT_OF_MEMORY[1], ASSERTION], ids=["memory", "assertion"])
@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("way", ["plain", "private", "method"])
def test_no_client_or_row_is_blamed_for_the_device(way, engine, error, tmp_path):
    finished, calls = [], []

    def loss(prediction, y):
        if finished:
            calls.append(None)
            raise error
        return nn.functional.cross_entropy(prediction, y, reduction="none")

    private = {"privacy": {"level": "sample", "noise_multiplier": 1.0}} if way == "private" else {}
    objects = {"model": small_mlp, "clients": datasets([8] * 4), "loss": loss}
    objects |= {"on_round": finished.append, "method": Asking() if way == "method" else None}
    with pytest.raises(RunError, match=r"Stopped after round 1: .*CUDA error.*--resume"):
        simulate(tmp_path, {"engine": engine} | private, **objects)
    run = fedsim.load_run(tmp_path)
    assert (run.summary["status"], run.rounds["failed"].tolist()) == ("failed", [0])
    halves = error is not ASSERTION and engine == "batched" and way != "method"
    assert len(calls) == (3 if halves else 1)  # four clients, two, and one


class Tabular(nn.Module):
    """Categories in columns of floats, each with a table of its own, beside a measurement."""

    def __init__(self):
        super().__init__()
        self.ward, self.drugs = nn.Embedding(4, 2), nn.EmbeddingBag(9, 2)
        self.head = nn.Linear(5, CLASSES)

    def forward(self, x):
        parts = self.ward(x[:, 0].long()), self.drugs(x[:, 2:].long()), x[:, 1:2]
        return self.head(torch.cat(parts, dim=1))


@pytest.mark.parametrize(
    ("ids_of", "limits"),
    [
        (lambda x: x, [7, 7, 7]),
        (lambda x: x.T.contiguous().view(-1), [7, 7, 7]),
        (lambda x: x[:, :-1].int(), [7, 7, None]),
        (lambda x: x.unbind(1)[1], [None, 7, None]),
        (lambda x: x % 7, [None] * 3),
        (lambda x: x.clamp_(max=6), [None] * 3),
    ],
)
def test_only_the_values_that_reach_a_table_unchanged_get_its_limit(ids_of, limits):
    x, table = torch.zeros(2, 3, dtype=torch.long), nn.Embedding(7, 2)
    with Lookups(x) as lookups:
        table(ids_of(x))
    assert lookups.limits.tolist() == [limit or torch.inf for limit in limits]


def test_each_column_and_each_key_has_its_own_limit():
    x, model = {"rows": torch.zeros(2, 4), "ward": torch.zeros(2).long()}, Tabular()
    with Lookups(x) as lookups:
        model(x["rows"]), model.ward(x["ward"])
    assert lookups.limits.tolist() == [4, torch.inf, 9, 9, 4]


class Lazy(Dataset):
    def __init__(self, *tensors):
        self.rows = TensorDataset(*tensors)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return self.rows[row]


def tokens():
    return nn.Sequential(nn.Embedding(7, 2), nn.Flatten(), nn.Linear(6, CLASSES))


@pytest.mark.parametrize(("kind", "id"), [(TensorDataset, 7), (TensorDataset, -1), (Lazy, 7)])
@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_an_id_out_of_range_never_reaches_the_device(engine, kind, id, tmp_path, caplog):
    x, y = torch.randint(7, (3, 40, 3)), torch.randint(CLASSES, (3, 40))
    x[1, 1, 2] = id
    objects = {"model": tokens, "clients": list(map(kind, x, y))}
    settings = {"engine": engine, "client.batch_size": 40}
    expected = simulate(tmp_path / "host", settings, **objects)
    with pretend_device(), caplog.at_level(logging.WARNING):
        run = simulate(tmp_path / "device", settings, **objects)
    assert f"index {id}, but the model's embedding takes 0 to 6" in caplog.messages[-1]
    assert run.rounds["failed"].tolist() == [1, 1]
    torch.testing.assert_close(run.state_dict(), expected.state_dict())


def test_a_vocabulary_that_is_too_small_is_refused_before_any_lookup(tmp_path):
    clients = [TensorDataset(torch.full((8, 3), 30), torch.arange(8) % CLASSES)]
    with pretend_device(), pytest.raises(InputError, match=r"index 30, but .* takes 0 to 6"):
        simulate(tmp_path, {}, model=tokens, clients=clients)
