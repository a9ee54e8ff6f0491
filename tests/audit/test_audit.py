"""Whole audits of the real mechanisms, sound and broken."""

import json
from itertools import product

import pytest

from fedsim import Experiment
from fedsim.audit import api, audit
from fedsim.audit.canaries import canary_count
from fedsim.cli import main
from fedsim.data.partitioning.hold_out import HoldOut
from fedsim.data.tables.delimited import Expected
from fedsim.simulation.forecast import forecast
from tests.audit.breaking import (
    FAULTS,
    half_noise,
    no_clipping,
    no_noise,
    noise_reused,
    noise_shared,
    one_round_counted,
    quarter_noise,
)

LEVELS = "sample", "client", "local"
DIGITS = Experiment(
    rounds=1,
    data={"source": "digits", "clients": 10},
    model={"name": "linear"},
    privacy={"level": "sample", "epsilon": 1.0},
)


@pytest.fixture(autouse=True)
def _as_few_canaries_as_in_a_long_run(monkeypatch):
    monkeypatch.setattr(api, "canary_count", lambda level, _: canary_count(level, rounds=100))


@pytest.mark.parametrize(
    ("level", "fault"), [p for p in product(LEVELS, FAULTS) if p != ("client", noise_shared)]
)
def test_each_fault_is_caught_at_a_claim_of_one(level, fault, monkeypatch):
    rounds = {one_round_counted: 10 if level == "sample" else 4, noise_reused: 2}.get(fault, 1)
    fault(monkeypatch, rounds)
    result = audit(DIGITS.updated({"privacy.level": level, "rounds": rounds}))
    assert 0.99 <= result.epsilon <= 1 and result.is_refuted and result.rounds == rounds
    is_subtle = fault in (half_noise, one_round_counted)  # which guesses alone may miss
    assert (result.epsilon_fitted if is_subtle else result.epsilon_lower_bound) > 1


@pytest.mark.parametrize("level", LEVELS)
def test_a_sound_mechanism_passes(level):
    result = audit(DIGITS.updated({"privacy.level": level, "rounds": 2}))
    assert result.epsilon_lower_bound < result.epsilon <= 1 < result.ceiling
    assert not result.is_refuted


@pytest.mark.parametrize("level", LEVELS)
def test_a_perceptron_at_epsilon_eight_leaks_measurably(level):
    changes = {"model.name": "mlp", "privacy.level": level, "privacy.epsilon": 8}
    result = audit(DIGITS.updated(changes))
    assert 1.5 < result.epsilon_lower_bound < 8 and not result.is_refuted


@pytest.mark.parametrize(
    ("fault", "changes"),
    [
        (no_clipping, {"engine": "loop"}),
        (no_noise, {"privacy.microbatch_size": 2, "data.augment": ["flip"]}),
        (no_noise, {"model.name": "mlp", "model.hidden": [4], "client.method": "FedPer"}),
        (quarter_noise, {"privacy.level": "client", "client.optimizer": "adam"}),
        (quarter_noise, {"privacy.level": "client", "client.sample_weights": "balanced"}),
        (no_noise, {"privacy.level": "client", "server.clients_per_round": 2}),
        (quarter_noise, {"privacy.level": "local", "server.strategy": "FedMedian"}),
    ],
)
def test_other_settings_keep_its_teeth(fault, changes, monkeypatch):
    fault(monkeypatch, 1)
    result = audit(DIGITS.updated(changes))
    assert result.is_refuted and result.engine == changes.get("engine", "batched")


@pytest.mark.parametrize("level", ["sample", "client"])
def test_added_clients_change_neither_the_claim_nor_where_the_budget_ends(level):
    privacy = {"level": level, "noise_multiplier": 4.0, "epsilon": 1.0}
    cohort = {"server.clients_per_round": 3} if level == "client" else {}
    experiment = DIGITS.updated({"privacy": privacy, "rounds": 50, **cohort})
    result = audit(experiment)
    assert result.clients > result.own_clients == 10 and 1 < result.rounds < 50
    assert result.epsilon == forecast(experiment)["epsilon"]


@pytest.fixture
def visits(tmp_path):
    """Three sites' rows, with numbers and dates that could be read in two ways."""
    rows = [
        f"{'abc'[n % 3]};{'üo'[n % 2]};1.{n:03};0{1 + n % 9}/01/2024;{n % 2}" for n in range(90)
    ]
    (tmp_path / "visits.csv").write_text(
        "\n".join(["site;ward;dose;day;y", *rows]), encoding="utf-8"
    )
    data = {"source": str(tmp_path / "visits.csv"), "label": "y", "client_column": "site"}
    return Experiment(rounds=1, model="linear", privacy=DIGITS.privacy, data=data | WRITTEN)


WRITTEN = {"decimal": ".", "day_first": True}


def test_a_table_passes_the_loaders_audit(visits):
    result = audit(visits)
    assert result.other_rows_changed == 0 and not result.is_refuted


def test_a_hold_out_by_position_fails_it(visits, monkeypatch):
    monkeypatch.setattr(HoldOut, "_by_content", lambda *_: None)
    for experiment in visits, DIGITS:
        result = audit(experiment)
        assert result.other_rows_changed > 0 and result.is_refuted


def test_so_does_a_cell_that_decides_how_its_column_is_read(visits, monkeypatch):
    monkeypatch.setattr(Expected, "by_cell", False)
    assert audit(visits).other_rows_changed > 60


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exp.toml").write_text(DIGITS.to_toml())

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["audit", "exp.toml", *arguments])
        assert [path.name for path in tmp_path.iterdir()] == ["exp.toml"]
        return stop.value.code, *(" ".join(text.split()) for text in capsys.readouterr())

    return run


def test_the_command_says_what_passing_is_worth(command):
    status, out, _ = command()
    assert status == 0 and "Passed. That is evidence, not proof" in out
    assert "30 clients in place of 10" in out
    status, out, _ = command("--set", "privacy.epsilon=80")
    assert status == 0 and "could not have failed" in out


def test_the_command_exits_with_one_above_the_claim(command, monkeypatch):
    no_noise(monkeypatch, 1)
    status, out, _ = command()
    assert status == 1 and "FAILED" in out
    status, out, _ = command("--json")
    answer = json.loads(out)
    assert status == 1 and answer["epsilon_lower_bound"] > 1 >= answer["epsilon"]


def test_clipping_alone_claims_nothing(command, tmp_path):
    settings = DIGITS.updated({"privacy.epsilon": None, "privacy.noise_multiplier": 0})
    (tmp_path / "exp.toml").write_text(settings.to_toml())
    status, out, _ = command("--json")
    assert status == 0 and json.loads(out)["epsilon"] is None
    assert json.loads(out)["epsilon_lower_bound"] > 3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"privacy": None}, "no [privacy] table"),
        ({"baseline": "pooled"}, "baseline:"),
        ({"faults.hostile": 0.2}, "faults.hostile:"),
        ({"privacy.level": "client", "server.strategy": "FedMedian"}, "server.strategy:"),
    ],
)
def test_refusals(changes, cause, command, tmp_path):
    (tmp_path / "exp.toml").write_text(DIGITS.updated(changes).to_toml())
    status, out, err = command()
    assert (status, out) == (2, "") and cause in err
