"""Apple's pfl, and the environment that it runs in."""

import os
import site
import subprocess
import sys
import venv
from itertools import chain
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from .replay import Replay
from .turns import Tick

VERSION = "0.6.0"


def pfl_python() -> str:
    """Made on first use. pfl's old pins go in front of our packages, so both have one torch."""
    home = Path(__file__).parents[2] / ".venv" / f"pfl-{VERSION}"
    python, ready = home / "bin" / "python", home / ".ready"
    if not ready.exists():
        print(f"Installing pfl in {home}", file=sys.stderr)
        venv.create(home, clear=True, symlinks=True)
        (packages,) = home.glob("lib/python*/site-packages")
        (packages / "shared.pth").write_text("\n".join(site.getsitepackages()))
        install = [python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
        subprocess.run([*install, f"pfl=={VERSION}"], stdout=sys.stderr, check=True)
        ready.touch()
    return str(python)


def federated_averaging(replay: Replay, tick: Tick) -> None:
    """At its best: tensors on the device, and no loader, scoring, printing or checkpoints."""
    os.environ["PFL_PYTORCH_DEVICE"] = str(replay.x.device)
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.aggregate.weighting import WeightByDatapoints
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.hyperparam import NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    class Ticking(TrainingProcessCallback):
        def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
            tick({})
            return False, Metrics()

    model, rounds = replay.model, len(replay.cohorts)
    model.loss = lambda x, y: cross_entropy(model(x), y)
    model.metrics = lambda x, y: {}
    clients = FederatedDataset(
        lambda rows: Dataset(replay.take(rows)), chain.from_iterable(replay.cohorts).__next__
    )
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=rounds,  # only in the first round, which is not timed
            train_cohort_size=len(replay.cohorts[0]),
            val_cohort_size=None,
        ),
        SimulatedBackend(clients, None, postprocessors=[WeightByDatapoints()]),
        PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), lr=1.0)),
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=replay.lr, local_batch_size=replay.batch_size
        ),
        callbacks=[Ticking()],
        send_metrics_to_platform=False,
    )
