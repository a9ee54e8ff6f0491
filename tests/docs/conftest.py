import shutil
import socket

import numpy as np
import pandas as pd
import pytest

from tools.docs import ROOT


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A reader's folder, with the files that the manual supposes, and no way out to a network."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "experiments", "experiments")

    rng = np.random.default_rng(0)
    (tmp_path / "hospitals").mkdir()
    for name in ("hospitals/north.csv", "hospitals/south.csv", "new.csv"):
        columns = {
            "age": rng.integers(20, 90, 60),
            "admitted": [f"2024-01-{day:02}" for day in rng.integers(1, 29, 60)],
            "ward": rng.choice(["A", "B", "C"], 60),
            "diagnosis": rng.choice(["healthy", "mild", "severe"], 60),
        }
        pd.DataFrame(columns).to_csv(name, index=False)

    def look_up(host, *arguments, resolve=socket.getaddrinfo, **options):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"This would reach {host}.")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return tmp_path
