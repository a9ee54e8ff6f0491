import pytest

from tests.released.inputs import write_inputs


@pytest.fixture(autouse=True)
def _among_the_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
