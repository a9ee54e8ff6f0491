import pytest
import torch
from safetensors.torch import load_file

import fedsim
from experiments.benchmarks.common import SMALL_CLIENTS
from experiments.benchmarks.replay import Replay, plain_loop


def test_the_plain_loop_reaches_fedsims_model_on_unequal_clients(tmp_path, monkeypatch):
    monkeypatch.setattr("fedsim.results.report.write_report", lambda run: None)
    data = {"source": "digits", "clients": 12, "partition": "dirichlet"}
    settings = {"data": data, "rounds": 5, "device": "cpu", "server.clients_per_round": 4}
    experiment = fedsim.Experiment.load(SMALL_CLIENTS, settings | {"model.name": "linear"})
    run = fedsim.simulate(experiment, out=tmp_path, verbose=False)

    replay, ticks = Replay.of(experiment), []
    plain_loop(replay, ticks.append)

    assert len(ticks) == 5
    assert len({len(rows) for rows in replay.cohorts[0]}) > 1
    torch.testing.assert_close(
        dict(replay.model.state_dict()), load_file(tmp_path / "model.safetensors")
    )
    assert replay.score()["accuracy"] == pytest.approx(run.summary["test_accuracy"])
    assert run.summary["test_accuracy"] > 0.3
