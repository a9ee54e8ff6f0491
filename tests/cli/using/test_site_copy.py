"""A site's copy of a model needs nothing of the server's, nor the site's folder around it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss

import fedsim
from fedsim.data.rules import DataRules
from fedsim.preparation.clients import prepare_clients
from fedsim.preparation.objects import Objects
from fedsim.results.site_copy import write_site_copy
from tests.cli.using.support import TABLE, probabilities


def test_it_predicts_and_is_evaluated(command, train, patients):
    train(TABLE, out="server")
    (code := Path("site/code/0").absolute()).mkdir(parents=True)
    (code / "site_width.py").write_text("WIDTH = 4\n")
    (code / "net.py").write_text(
        "import torch, site_width\nmake = lambda: torch.nn.Linear(site_width.WIDTH, 2).double()\n"
    )
    shutil.copy("server/schema.json", "site")
    data = {"schema": "site/schema.json", "client_column": "site"}
    experiment = fedsim.Experiment(
        device="cpu", engine="loop", model=f"{code}/net.py:make", data=data
    )
    own = str(Path("new.csv").absolute())
    alone = {"data.source": own, "data.client_column": None, "data.clients": 1, "data.seed": 99}
    clients = prepare_clients(experiment.updated(alone), Objects())
    write_site_copy(
        *(Path("site/runs/1f"), experiment, clients.model, clients.federation),
        site="north",
        round=2,
        rules=DataRules.PLAIN,
        own_data=own,
    )
    shutil.move("site/runs/1f", "copy")
    for gone in "site", "server":
        shutil.rmtree(gone)
    Path("old.csv").unlink()

    test = clients.federation.test
    x, y = test.read(test.rows)
    with torch.no_grad():
        expected = clients.model(x).softmax(1).numpy()
    assert "--run-code" in command("predict copy new.csv", 2)
    found = probabilities(command("predict copy new.csv --run-code"))
    np.testing.assert_allclose(found[test.rows], expected, rtol=1e-4)
    held_out = json.loads(command("evaluate copy --run-code --json"))
    assert held_out["metrics"]["loss"] == pytest.approx(log_loss(y, expected))
    assert json.loads(command("evaluate copy new.csv --run-code --json"))["rows"] == 200
    assert Path("copy/code/name/site_width.py").exists()
    assert "The server has the run's report" in command("report copy", 2)

    patients[300:][::-1].to_csv("new.csv", index=False)
    assert "has changed since the run" in command("evaluate copy --run-code", 2)
