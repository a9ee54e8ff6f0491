"""Whole audits of the real mechanisms, sound and broken."""

import json
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fedsim import Experiment
from fedsim.audit import api, audit
from fedsim.audit.adversary import MatchedFilter
from fedsim.audit.canaries import canary_count, plant
from fedsim.cli import main
from fedsim.data import token_ids
from fedsim.data.partitioning.hold_out import HoldOut
from fedsim.data.tables.delimited import Expected
from fedsim.privacy.accounting.toeplitz import Participation, Toeplitz
from fedsim.simulation.forecast import forecast
from tests.audit.breaking import (
    FAULTS,
    accounts_not_composed,
    correlation_not_counted,
    half_noise,
    no_clipping,
    no_noise,
    noise_reused,
    noise_shared,
    one_round_counted,
    other_correlation,
    quarter_noise,
    turns_not_limited,
    turns_one_round_too_near,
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


CORRELATED = DIGITS.updated(
    {
        "rounds": 12,
        "server.clients_per_round": 3,
        "privacy": {"level": "client", "epsilon": 1.0, "noise": "correlated"},
    }
)


@pytest.mark.parametrize("changes", [{}, {"privacy.noise": "independent", "faults.dropout": 0.1}])
def test_public_cohorts_are_attacked_as_well_as_the_other_levels(changes):
    result = audit(
        CORRELATED.updated({"privacy.epsilon": 3, "privacy.min_separation": 3} | changes)
    )
    assert 1 < result.epsilon_lower_bound < 3 and 1.8 < result.epsilon_fitted < 3
    assert result.turns_beyond_limits == 0 and not result.is_refuted


def test_the_matched_filter_reaches_the_accountants_sensitivity():
    """Scores of noise alone have unit variance, and a canary adds the norm of C times its turns."""
    noise, limits, rounds = Toeplitz((0.9, 0.5), (0.3, 0.2)), Participation(4), 12
    coins = np.random.default_rng(0).random(2**15) < 0.5
    planting = plant("client", np.ones(2**16, int), coins, 1)
    adversary = MatchedFilter(torch.arange(len(coins))[None], planting, noise, limits)
    c = noise.coefficients(rounds)
    matrix = np.array([[c[t - s] * (s <= t) for s in range(rounds)] for t in range(rounds)])
    draws = np.linalg.solve(matrix, np.random.default_rng(1).normal(0, 8, (rounds, len(coins))))
    for index, drawn in enumerate(draws):
        is_turn = index % 4 == 0
        adversary.tap(SimpleNamespace(clients=planting.owners[: len(coins) * is_turn]), None)
        adversary.see(torch.from_numpy(drawn + is_turn * coins))
        adversary.end_round(index + 1)
    heads, tails = adversary.scores[coins], adversary.scores[~coins]
    assert tails.std() == pytest.approx(1, abs=0.03)
    best = noise.sensitivity(rounds, limits) / 8
    assert heads.mean() - tails.mean() == pytest.approx(best, abs=0.035)


@pytest.mark.parametrize(
    "fault",
    [no_noise, half_noise, noise_reused, no_clipping, correlation_not_counted, other_correlation],
)
def test_each_fault_in_correlated_noise_is_caught(fault, monkeypatch):
    fault(monkeypatch, 12)
    # That one leaves three quarters of the noise, which shows only at a large epsilon.
    claim, rounds = (8, 24) if fault is correlation_not_counted else (1, 12)
    result = audit(CORRELATED.updated({"rounds": rounds, "privacy.epsilon": claim}))
    assert 0.99 * claim <= result.epsilon <= claim < result.epsilon_fitted
    assert result.is_refuted and result.turns_beyond_limits == 0


@pytest.mark.parametrize("fault", [None, turns_one_round_too_near, turns_not_limited])
def test_cohorts_are_held_to_their_limits(fault, command, tmp_path, monkeypatch):
    limits = {"privacy.min_separation": 2, "privacy.max_participations": 2, "rounds": 6}
    (tmp_path / "exp.toml").write_text(CORRELATED.updated(limits).to_toml())
    if fault:
        fault(monkeypatch, 6)
    status, out, _ = command()
    assert status == bool(fault) == ("FAILED. Clients took part sooner or more often" in out)
    assert (" 0 turns broke" in out) == (not fault)


@pytest.mark.parametrize("fault", [None, accounts_not_composed])
def test_a_person_at_several_clients_is_attacked_at_all_of_them(fault, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "canary_count", lambda *_: 1024)
    if fault:
        fault(monkeypatch, 1)
    # Only one person is at all four sites.
    rows = [f"{n % 4},{0 if n < 4 else n},{n / 1024},{n % 3 % 2}" for n in range(1024)]
    (tmp_path / "visits.csv").write_text("\n".join(["site,patient,dose,y", *rows]))
    columns = {"label": "y", "client_column": "site", "person_column": "patient"}
    data = {"source": str(tmp_path / "visits.csv"), "test_fraction": 0.0, **columns}
    result = audit(DIGITS.updated({"data": data, "client.batch_size": 256, "privacy.epsilon": 2}))
    assert result.clients_per_canary == 4 and result.epsilon_fitted > 2.5
    assert result.is_refuted == bool(fault) == (result.epsilon <= 2)


TEXTS = """
import torch

class Model(torch.nn.Embedding):
    def __init__(self):
        super().__init__(9, 9)

    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids)

def texts():
    ids = [torch.arange(1, 3 + (n + 2) % 6) for n in range(128)]
    rows = [{"input_ids": i, "attention_mask": i * 0 + 1, "labels": i.roll(1)} for i in ids]
    return {"a": rows[:64], "b": rows[64:]}
"""


@pytest.mark.parametrize(
    ("level", "fault"), [("sample", no_noise), ("client", no_noise), ("client", None)]
)
def test_texts_of_unequal_length(level, fault, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "canary_count", lambda *_: 256)
    monkeypatch.setattr(token_ids, "needs_checks", lambda *_: True)  # as on a GPU
    if fault:
        fault(monkeypatch, 1)
    (file := tmp_path / "texts.py").write_text(TEXTS)
    changes = {"data": {"source": f"{file}:texts"}, "model": f"{file}:Model"}
    result = audit(DIGITS.updated(changes | {"privacy.level": level, "client.batch_size": 64}))
    assert result.is_refuted == bool(fault)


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
