import pytest

import fedsim
from tests.results.conftest import browser, open_page  # noqa: F401
from tests.support import datasets, small_mlp


@pytest.fixture
def no_reports(monkeypatch):
    """Drawing takes longer than these runs do."""

    def write_report(run):
        (run.path / "report.html").touch()

    monkeypatch.setattr("fedsim.results.report.write_report", write_report)
    monkeypatch.setattr("fedsim.comparison.report.body", lambda comparison: [])


@pytest.fixture
def quick(tmp_path, no_reports):
    """Compares on three small clients. Settings are dotted keys."""

    def compare(settings=None, *, out="out", **arguments):
        defaults = {"rounds": 3, "device": "cpu", "engine": "loop", "client.batch_size": 8}
        experiment = fedsim.Experiment().updated(defaults | (settings or {}))
        objects = {"model": small_mlp, "clients": datasets([20, 20, 20]), "seeds": 2}
        return fedsim.compare(experiment, out=tmp_path / out, verbose=False, **objects | arguments)

    return compare
