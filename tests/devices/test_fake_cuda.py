"""The batched engine on fake CUDA tensors: what would raise on a card raises here."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from fedsim.clients.selection import choose_engine
from fedsim.clients.task import Recipe, Task
from fedsim.learning.state import ModelState
from fedsim.models import BUILT_IN, resnet20
from fedsim.optim import AdamConfig, SGDConfig
from fedsim.privacy.mechanism import Terms
from fedsim.privacy.sample_level import SampleLevel
from tests.clients.zoo import VOCABULARY, ZOO
from tests.devices.fake_cuda import CUDA, fake_cuda, fake_data, make_fake
from tests.support import CLASSES, CRITERION, client_data

pytestmark = [
    pytest.mark.cuda_build,
    pytest.mark.skipif(torch.__version__ < "2.11", reason="older fake tensors need a driver"),
]

RECIPE = Recipe(SGDConfig(0.05, momentum=0.9), batch_size=4)
SIZES, PICTURE = [8, 8, 4], (1, 28, 28)
MODELS = {factory.__name__: (factory, shape, tokens) for factory, shape, tokens, _ in ZOO} | {
    name: (lambda name=name: BUILT_IN[name](PICTURE, CLASSES), PICTURE, False)
    for name in BUILT_IN
    if name not in ("unet", "lstm")  # which do not classify pictures
}
MIXING = {factory.__name__ for factory, *_, may_pad in ZOO if not may_pad} | {"resnet20"}
MODELS["resnet20, group"] = lambda: resnet20(PICTURE, CLASSES, 1, "group"), PICTURE, False


def train_a_chunk(name, recipe, privacy=None):
    factory, shape, is_tokens = MODELS[name]
    options = {"dtype": torch.float32, "weighted": True, "vocabulary": is_tokens * VOCABULARY}
    model, data = factory(), client_data(SIZES, shape, **options)
    engine = choose_engine("batched", model, CRITERION, data, recipe, 3, 2**27, privacy)
    with fake_cuda():
        make_fake(model)
        task = Task(0, 1, ModelState.of(model), recipe)
        engine = replace(engine, data=fake_data(data))
        engine.chunks = lambda recipe, clients: [clients]
        engine._last_resort = lambda task, client, reason: pytest.fail(reason)
        (updates,) = engine.train(task, range(len(SIZES)))
        total = updates.weighted_sum(updates.norms() + updates.magnitudes())
    assert (total.device, total.shape) == (CUDA, task.start.parameters.shape)


@pytest.mark.parametrize("optimizer", [RECIPE.optimizer, AdamConfig()], ids=["sgd", "adam"])
@pytest.mark.parametrize("name", MODELS)
def test_a_chunk_trains(name, optimizer):
    train_a_chunk(name, replace(RECIPE, optimizer=optimizer))


@pytest.mark.parametrize("name", [name for name in MODELS if name not in MIXING])
def test_a_chunk_trains_with_dp_sgd(name):
    terms = Terms(1.0, 1e-5, None, noise_multiplier=1.0, secure=False, seed=0)
    train_a_chunk(name, RECIPE, SampleLevel(terms, None, np.array(SIZES), batch_size=4))
