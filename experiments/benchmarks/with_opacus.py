"""Opacus on ready-made batches, with no loader or sampling charged to it."""

import time
import warnings
from collections.abc import Callable

import torch
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from fedsim.data.builtin.sources import load_source
from fedsim.models import BUILT_IN

from .turns import Facts, Tick

MODES = ("hooks", "ghost", "functorch", "ew")
BATCH_SIZE, LEARNING_RATE, CLIP, NOISE_MULTIPLIER = 250, 1.0, 1.0, 1.0
TRIAL_BATCHES = 4

Batches = list[tuple[Tensor, Tensor]]


def private_epochs(name: str, device: str, tick: Tick) -> Facts:
    """Epochs of Fashion-MNIST without end, in the fastest mode. The first tick is the trial's."""
    warnings.filterwarnings("ignore", "Secure RNG|Full backward hook")
    source = load_source("fashion-mnist")
    x, y = (t[: source.train_rows].to(device) for t in (source.examples.x, source.examples.y))
    batches = list(zip(x.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True))
    trainers = {mode: trainer(name, mode, TensorDataset(x, y)) for mode in MODES}

    def seconds(mode: str) -> float:
        started = time.perf_counter()
        trainers[mode](batches[:TRIAL_BATCHES])
        return time.perf_counter() - started

    _, fastest = min((seconds(mode), mode) for mode in 3 * MODES)
    while True:
        tick({"mode": fastest})
        trainers[fastest](batches)


def trainer(name: str, mode: str, data: TensorDataset) -> Callable[[Batches], float]:
    model = BUILT_IN[name]((1, 28, 28), 10).to(data.tensors[0].device)
    criterion = nn.CrossEntropyLoss()
    model, optimizer, *others = PrivacyEngine(accountant="rdp").make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=LEARNING_RATE),
        data_loader=DataLoader(data, batch_size=BATCH_SIZE),
        criterion=criterion,
        noise_multiplier=NOISE_MULTIPLIER,
        max_grad_norm=CLIP,
        grad_sample_mode=mode,
        poisson_sampling=False,
    )
    criterion = others[0] if mode == "ghost" else criterion

    def train(batches: Batches) -> float:
        for x, y in batches:
            optimizer.zero_grad()
            loss = criterion(model(x), y)
            loss.backward()
            optimizer.step()
        return loss.item()  # waits for a GPU

    return train
