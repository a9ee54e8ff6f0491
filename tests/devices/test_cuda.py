"""What only a real card can show."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedsim
from fedsim.clients.task import Recipe, Task
from fedsim.kernels import float32_products, using_kernels
from fedsim.learning.state import ModelState
from fedsim.optim import PrivateOptimizer, SGDConfig
from tests.clients.zoo import IMAGE, VOCABULARY, ZOO, Attention, Recurrent, Residual, Tutorial
from tests.devices.test_meta import moved
from tests.support import CLASSES, CRITERION, GPU, client_data, make_engine, train_all

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_report")]

RECIPE = Recipe(SGDConfig(0.05, momentum=0.9, weight_decay=0.01), batch_size=4, proximal_mu=0.1)
SIZES = [8, 8, 7, 4]
DIGITS = {"source": "digits", "clients": 40}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-5)])
@pytest.mark.parametrize("setting", ["loop", "batched"])
@pytest.mark.parametrize("entry", ZOO, ids=lambda entry: entry[0].__name__)
def test_each_engine_gives_the_cpu_loops_result(entry, setting, dtype, tolerance):
    factory, shape, is_tokens, _ = entry
    options = {"dtype": dtype, "weighted": True, "vocabulary": is_tokens * VOCABULARY}
    model, data = factory().to(dtype), client_data(SIZES, shape, **options)
    expected = train_all(make_engine("loop", model, data, RECIPE), model, data, RECIPE)
    model, data = model.to(GPU), moved(data, GPU)
    with using_kernels("repeatable", torch.device(GPU)):
        actual = train_all(make_engine(setting, model, data, RECIPE), model, data, RECIPE)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_device=False)


@pytest.mark.skipif(GPU != "cuda", reason="only CUDA can say when it waits")
@pytest.mark.parametrize("factory", [Tutorial, Residual])
def test_the_host_never_waits_while_a_chunk_trains(factory):
    model = factory().cuda()
    data = moved(client_data([8] * 4, IMAGE, dtype=torch.float32, weighted=True), "cuda")
    with using_kernels("repeatable", torch.device("cuda")):
        engine = make_engine("batched", model, data, RECIPE)
        torch.cuda.set_sync_debug_mode("error")
        try:
            (updates,) = engine.train(Task(0, 1, ModelState.of(model), RECIPE), range(4))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert updates.losses.isfinite().all()


def sentences(count=6):
    tokens, labels = torch.randint(VOCABULARY, (count, 12, 5)), torch.randint(CLASSES, (count, 12))
    return list(map(TensorDataset, tokens, labels))


WORKLOADS = {
    "resnet20": ({"data": DIGITS, "model": "resnet20", "server.clients_per_round": 4}, None),
    "private resnet20": (
        {
            "data": DIGITS,
            "model": {"name": "resnet20", "num_layer_groups": 1, "norm": "group"},
            "server.clients_per_round": 4,
            "privacy": {"level": "sample", "noise_multiplier": 1.0},
        },
        None,
    ),
    "recurrent": ({}, Recurrent),
    "attention": ({}, Attention),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_resumed_run_equals_an_unbroken_one_byte_for_byte(name, tmp_path):
    settings, model = WORKLOADS[name]
    objects = {"model": model, "clients": sentences()} if model else {}

    def run(rounds, out):
        base = fedsim.Experiment(rounds=rounds, device=GPU, engine="batched")
        given = base.updated(settings)
        return fedsim.simulate(given, out=tmp_path / out, resume=True, verbose=False, **objects)

    run(1, "resumed")
    resumed, unbroken = run(3, "resumed"), run(3, "unbroken")
    assert not resumed.rounds["failed"].any()
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)


def test_the_fastest_kernels_end_near_the_repeatable_ones(tmp_path):
    def run(kernels):
        given = fedsim.Experiment(rounds=2, device=GPU, data=DIGITS, kernels=kernels)
        return fedsim.simulate(given, out=tmp_path / kernels, verbose=False).state_dict()

    torch.testing.assert_close(run("fastest"), run("repeatable"), atol=1e-3, rtol=0)


def test_with_tf32_allowed_a_clipped_gradient_has_the_clips_norm():
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.Flatten(), nn.Linear(256, CLASSES)).to(GPU)
    optimizer = PrivateOptimizer(torch.optim.SGD(model.parameters(), lr=0), 0.01, batch_size=1)
    learner = fedsim.Learner(model, CRITERION, None, GPU, optimizer)
    with float32_products(tf32=True):
        for x in torch.randn(50, 1, 32, 4, 4):
            learner.fit_batch((x, torch.zeros(1).long()), dp_noise=torch.zeros(learner.model_dim))
            assert learner.get_grad_tensor().double().norm().item() == pytest.approx(0.01, rel=1e-5)
    assert optimizer.one_pass


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_a_token_beyond_the_vocabulary_fails_its_client_alone(engine, tmp_path):
    clients = sentences(40)
    clients[2].tensors[0][3, 1] = VOCABULARY
    given = fedsim.Experiment(rounds=2, device=GPU, engine=engine, data={"test_fraction": 0})
    run = fedsim.simulate(given, model=Attention, clients=clients, out=tmp_path, verbose=False)
    assert run.rounds[["clients", "failed"]].values.tolist() == [[39, 1]] * 2
