import pytest

import fedsim
from tests.deploy.post import Post, experiment


@pytest.fixture
def post(tmp_path, monkeypatch, no_report):
    """Makes a federation in this process. Settings are dotted keys."""
    monkeypatch.setattr("fedsim.deploy.apps.print_notices", lambda: None)

    def make(settings=None, **arguments):
        given = settings if isinstance(settings, fedsim.Experiment) else experiment(settings)
        return Post(tmp_path / "deployment", given, **arguments)

    return make


@pytest.fixture
def simulate(tmp_path, no_report):
    return lambda given: fedsim.simulate(given, out=tmp_path / "simulated", verbose=False)
