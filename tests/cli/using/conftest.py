import numpy as np
import pandas as pd
import pytest

import fedsim
from tests.cli.commands import status_of


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Gives the output of a command that succeeds, and the errors of one that does not."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        capsys.readouterr()
        found = status_of(*line.split())
        out, run.notices = capsys.readouterr()
        assert found == status, run.notices
        return run.notices if status else out

    return run


@pytest.fixture
def train(command, no_report):
    def run(data, settings=None, out="run", **objects):
        given = {"rounds": 2, "engine": "loop", "device": "cpu", "model": "linear", "data": data}
        experiment = fedsim.Experiment(**given).updated(settings or {})
        return fedsim.simulate(experiment, out=out, verbose=False, **objects)

    return run


@pytest.fixture
def patients(command):
    """The first 300 are in old.csv, and the rest in new.csv."""
    rng = np.random.default_rng(0)
    age, ward = rng.normal(60, 10, 500).round(1), rng.choice(["East", "West"], 500)
    risk = (age - 60) / 8 + (ward == "East") + rng.logistic(size=500)
    frame = pd.DataFrame({"site": rng.choice(["a", "b"], 500), "age": age, "ward": ward})
    frame["ill"] = np.where(risk > 1, "yes", "no")
    frame.loc[::17, "age"] = np.nan
    frame[:300].to_csv("old.csv", index=False)
    frame[300:].drop(columns="site").to_csv("new.csv", index=False)
    return frame
