"""Audits of the private scales and scores, sound and broken."""

import json

import numpy as np
import pytest

from fedsim import Experiment
from fedsim.audit import api
from fedsim.audit.statistics import audit_statistics
from fedsim.cli import main
from fedsim.preparation import statistics
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import prepare
from fedsim.privacy.statistics import budget, queries, scores
from tests.audit.breaking import half_noise


@pytest.fixture(autouse=True)
def _few_draws(monkeypatch):
    """Which makes the margin a fifth."""
    monkeypatch.setattr("fedsim.audit.statistics._DRAWS", 300)


@pytest.fixture
def experiment(tmp_path):
    rows = [f"{n // 2 % 2},{n // 2},{n % 37},{n % 2}" for n in range(1600)]
    (tmp_path / "visits.csv").write_text("\n".join(["site,patient,dose,y", *rows]))
    columns = {"label": "y", "client_column": "site", "person_column": "patient"}
    return Experiment(
        rounds=1,
        engine="loop",
        model="linear",
        data={"source": str(tmp_path / "visits.csv"), "test_fraction": 0.05, **columns},
        client={"batch_size": 1000},
        privacy={"level": "sample", "noise_multiplier": 5.0, "statistics_epsilon": 1.0},
    )


@pytest.mark.parametrize(("level", "least"), [("sample", 0.7), ("client", 0.7), ("local", 0.45)])
def test_sound_statistics_measure_a_little_under_their_charge(
    experiment, level, least, monkeypatch
):
    monkeypatch.setattr(statistics, "refuse_too_few", lambda *_: None)
    charged, measured = audit_statistics(
        prepare(experiment.updated({"privacy.level": level}), Objects())
    )
    assert least < measured < 0.99 <= charged <= 1


def _key_noise(patch, key):
    source = statistics.noise_source
    patch.setattr(statistics, "noise_source", lambda *a: source(*a[:3], *key(*a[3:])))


def noise_reused(patch, rounds):
    _key_noise(patch, lambda step, client: (0, client))


def noise_shared(patch, rounds):
    _key_noise(patch, lambda step, client: (step, 0))


def scores_repeat_the_scales_steps(patch, rounds):
    ask = budget.Statistics._ask
    patch.setattr(budget.Statistics, "_ask", lambda self, sites, _: ask(self, sites, 0))


def no_clipping(patch, rounds):
    def sums(self, place, values, weights):
        u = (values - self.centres[place]) / self.radii[place]
        return np.array([weights.sum(), weights @ u, weights @ (2 * u**2 - 1)])

    patch.setattr(queries.Moments, "of_column", sums)


def rows_counted_one_by_one(patch, rounds):
    exact = queries.exact_sum
    patch.setattr(queries, "exact_sum", lambda query, values, _: exact(query, values))


def queries_not_charged(patch, rounds):
    patch.setattr(scores, "STEPS", 0)


@pytest.mark.parametrize(
    "fault",
    [
        noise_reused,
        noise_shared,
        scores_repeat_the_scales_steps,
        no_clipping,
        rows_counted_one_by_one,
        queries_not_charged,
    ],
)
def test_each_fault_is_caught(experiment, fault, monkeypatch):
    fault(monkeypatch, 1)
    charged, measured = audit_statistics(prepare(experiment, Objects()))
    assert 0.99 <= charged <= 1 < measured


def test_the_command_fails_on_the_statistics_alone(experiment, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(api, "canary_count", lambda *_: 128)
    half_noise(monkeypatch, 1)
    (tmp_path / "exp.toml").write_text(experiment.to_toml())
    with pytest.raises(SystemExit) as stop:
        main(["audit", str(tmp_path / "exp.toml"), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert stop.value.code == 1 and found["statistics_epsilon_measured"] > 1.3
    assert max(found["epsilon_lower_bound"], found["epsilon_fitted"]) < found["epsilon"]
