"""What the user is told when their code raises in a client."""

import pytest
import torch

import fedsim
from fedsim.cli.common import say_result
from fedsim.errors import RunError
from fedsim.extend import Method, Training
from fedsim.results.report import write_report
from tests.support import datasets

FORTY = {"clients": datasets([4] * 40)}


class Crashing(Method):
    def fit(self, client):
        if client.id % 3 == 1 and client.round > 1:
            raise KeyError(f"<b>{client.id}")
        return (yield Training(client.received))


def test_one_traceback_and_a_count_everywhere(quick, caplog, capsys):
    settings = {"rounds": 2, "data.test_fraction": 0.0}
    quick(settings, method=Crashing(), **FORTY)
    assert caplog.text.count("Traceback") == caplog.text.count("client.on_error") == 1
    assert 'raise KeyError(f"<b>{client.id}")' in caplog.text and "routines.py" not in caplog.text

    run = quick(settings | {"rounds": 3}, method=Crashing(), resume=True, **FORTY)
    assert run.rounds.failed.tolist() == [0, 13, 13]
    assert (run.summary["status"], run.summary["failed_clients"]) == ("finished", 13)
    told = "13 of 40 clients failed at least once, first in round 2, client 1: KeyError"
    assert run.summary["message"].startswith(told)
    page = write_report(run).read_text()
    assert told in page and "<b>1" not in page
    say_result(run.path)
    assert "but 13 of 40 clients failed" in capsys.readouterr().out


def test_a_run_can_stop_at_the_first_and_then_go_on(quick, tmp_path):
    with pytest.raises(RunError, match=r"(?s)Round 2 stops at client 1: KeyError.*Traceback"):
        quick({"client.on_error": "stop"}, method=Crashing(), **FORTY)
    stopped = fedsim.load_run(tmp_path / "run")
    assert (stopped.summary["status"], stopped.summary["rounds"]) == ("failed", 1)
    first = quick({"rounds": 1}, out="first", method=Crashing(), **FORTY)
    torch.testing.assert_close(stopped.state_dict(), first.state_dict(), atol=0, rtol=0)
    assert quick(method=Crashing(), resume=True, **FORTY).summary["failed_clients"] == 13


class Fussy(torch.nn.Linear):
    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        if len(x) == 7:
            raise ValueError("seven rows")
        return super().forward(x)


@pytest.mark.parametrize(
    "more",
    [
        {"engine": "loop"},
        {"engine": "batched"},
        {"server.buffer": 2},
        {"server": {"sampler": {"name": "power-of-choice", "candidates": 3}}},
        {"privacy": {"level": "local", "noise_multiplier": 1.0}},
    ],
)
def test_a_models_error_is_shown_from_its_own_line(quick, more, caplog):
    settings = {"client.batch_size": 20, "data.test_fraction": 0.0} | more
    run = quick(settings, model=Fussy, clients=datasets([20, 7, 20]))
    assert run.summary["failed_clients"] == 1 and caplog.text.count("Traceback") == 1
    assert 'raise ValueError("seven rows")' in caplog.text
    assert ("client.on_error" in caplog.text) == ("privacy" not in more)
    assert ("seven rows" in run.summary["message"]) == ("privacy" not in more)
