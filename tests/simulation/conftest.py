import pytest

import fedsim
from tests.support import datasets, small_mlp


@pytest.fixture
def quick(tmp_path, no_report):
    """Runs five small clients. Settings are dotted keys."""

    def run(settings=None, *, out="run", **arguments):
        defaults = {"rounds": 6, "device": "cpu", "client.batch_size": 4}
        experiment = fedsim.Experiment().updated(defaults | (settings or {}))
        arguments = {"model": small_mlp, "clients": datasets([20, 13, 9, 30, 20])} | arguments
        return fedsim.simulate(experiment, out=tmp_path / out, verbose=False, **arguments)

    return run
