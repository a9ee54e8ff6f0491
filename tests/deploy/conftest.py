import itertools
import shutil

import pytest

import fedsim
from fedsim.deploy.server import proxy
from fedsim.errors import InputError
from tests.deploy.commands import Command, wait_until, working_in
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
def heart(shared_data, tmp_path):
    """A copy, since each site keeps its ledger beside its file."""
    return shutil.copytree(shared_data / "heart", tmp_path / "heart", copy_function=shutil.copyfile)


@pytest.fixture
def nginx(tmp_path):
    try:
        proxy.command(tmp_path)
    except InputError:
        pytest.skip("needs Debian's package nginx")


@pytest.fixture
def deploy(tmp_path):
    """Starts `fedsim deploy` in a process of its own."""
    numbers, started = itertools.count(), []

    def start(*arguments, host=()):
        log = tmp_path / f"{next(numbers)}.log"
        started.append(Command(log, *arguments, cwd=tmp_path, host=host))
        return started[-1]

    yield start
    for command in started:
        command.kill()
    wait_until(lambda: not working_in(tmp_path))


@pytest.fixture
def simulate(tmp_path, no_report):
    return lambda given: fedsim.simulate(given, out=tmp_path / "simulated", verbose=False)
