import gc
import inspect
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests.support import GPU
from tests.trials import remember_trials

ABOUT_TRIALS = ("tests/clients/test_selection.py", "tests/clients/test_frozen_", "tests/released/")

settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=HealthCheck,
)
settings.load_profile("seeded")

# Test workers and the processes they start share few cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
gc.set_threshold(50_000)  # with torch's objects in the heap, each full collection is slow


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """Only a power cut could tell the difference. A killed process leaves the same files."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # which also refuses a closed file
        yield


@pytest.fixture(autouse=True)
def _seeded(request):
    seeded = torch if request.node.get_closest_marker("gpu") else torch.default_generator
    seeded.manual_seed(0)  # torch's own also seeds each kind of device, which takes a millisecond


@pytest.fixture(autouse=True)
def _trials(request):
    """A test that patches something may be about a trial, or change how one ends."""
    is_anew = (
        "monkeypatch" in inspect.signature(request.function).parameters
        or any(map(request.node.get_closest_marker, ("gpu", "cuda_build")))
        or request.node.nodeid.startswith(ABOUT_TRIALS)
    )
    with pytest.MonkeyPatch.context() as patch:
        if not is_anew:
            remember_trials(patch)
        yield


@pytest.fixture(scope="session")
def fashion_mnist():
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.is_dir():
        pytest.skip("needs Debian's package dataset-fashion-mnist")
    return folder


@pytest.fixture(scope="session")
def shared_data():
    if not (folder := os.environ.get("FEDSIM_TEST_DATA")):
        pytest.skip("needs FEDSIM_TEST_DATA, the folder with heart/, penguins/ and leaf/")
    return Path(folder).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and GPU == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("cuda_build") and not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of torch")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Under .ci/run, which installs everything, only GPU tests may skip."""
    report = yield
    needs_cuda = any(map(item.get_closest_marker, ("gpu", "cuda_build")))
    if report.skipped and os.environ.get("FEDSIM_NO_SKIPS") and not needs_cuda:
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr[2]}"
    return report


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes longer than most runs do."""
    monkeypatch.setattr("fedsim.results.report.write_report", lambda run: None)


@pytest.fixture
def blank_charts(monkeypatch):
    """Pages and figures are written, with nothing drawn in them."""
    monkeypatch.setattr("fedsim.results.report.charts.Chart._figure", property(blank_figure))


def blank_figure(chart):
    from matplotlib.figure import Figure

    return Figure()


@pytest.fixture
def no_notices(monkeypatch):
    """A deployment's apps would go on printing them for the rest of the process."""
    monkeypatch.setattr("fedsim.deploy.apps.print_notices", lambda: None)
