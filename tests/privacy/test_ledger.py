"""A run's ledger as a stored format. If the first test fails, raise FORMAT and still read this."""

import numpy as np
import pytest

import fedsim
from fedsim.errors import InputError
from fedsim.privacy import accounting
from fedsim.privacy.ledger import Ledger
from fedsim.privacy.mechanism import Terms
from fedsim.privacy.sample_level import SampleLevel
from fedsim.rounds.samplers import UniformSampler
from tests.support import datasets, small_mlp

FORMAT_1 = """\
{"format": 1, "level": "sample", "secure": false, "sample_rates": [0.5, 0.25], \
"noise_multipliers": [2.0, 2.0]}
{"round": 1, "accounts": [0, 1], "steps": [2, 4]}
{"round": 2, "accounts": [0, 1], "steps": [2, 4]}
"""


def steps_in(text, folder, secure=False):
    """As a run reads them whose checkpoint stands after round 1."""
    (folder / "ledger.jsonl").write_text(text)
    ledger = Ledger(2, secure)
    ledger.read(folder / "ledger.jsonl", rounds_done=1, at_least=np.array([2, 4]))
    return ledger.steps.tolist()


def test_a_run_writes_format_1(tmp_path, monkeypatch):
    monkeypatch.setattr("fedsim.results.report.write_report", lambda run: None)
    experiment = fedsim.Experiment(
        rounds=2,
        device="cpu",
        engine="loop",
        data={"test_fraction": 0.0},
        client={"batch_size": 4},
        privacy={"level": "sample", "noise_multiplier": 2.0},
    )
    clients = datasets([8, 16])
    fedsim.simulate(experiment, model=small_mlp, clients=clients, out=tmp_path, verbose=False)
    assert (tmp_path / "ledger.jsonl").read_text() == FORMAT_1


def test_format_1_is_read_and_a_lost_round_stays_charged_only_with_secure_noise(tmp_path):
    assert steps_in(FORMAT_1, tmp_path) == [2, 4]
    assert steps_in(FORMAT_1, tmp_path, secure=True) == [4, 8]


def test_a_newer_format_is_refused(tmp_path):
    with pytest.raises(InputError, match="has format 3, and this fedsim reads up to format 2"):
        steps_in(FORMAT_1.replace('"format": 1', '"format": 3'), tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        FORMAT_1.replace('"format": 1, ', ""),
        FORMAT_1 + '{"round": 3, "accounts": [1], "steps": [-4]}\n',
        FORMAT_1 + '{"round": 3, "accounts": [-1], "steps": [4]}\n',
        FORMAT_1 + '{"round": 3, "accounts": [2], "steps": [4]}\n',
        FORMAT_1 + '{"round": 3, "accounts": [0, 1], "steps": [2]}\n',
    ],
)
def test_a_damaged_ledger_is_refused(text, tmp_path):
    with pytest.raises(InputError, match="the spend is unknown"):
        steps_in(text, tmp_path, secure=True)


def test_an_account_that_is_charged_twice_pays_twice():
    ledger = Ledger(2, secure=False)
    ledger.charge(1, [1, 1], [3, 3])
    assert ledger.steps.tolist() == [0, 6]


def test_a_zeroed_end_is_damage_unless_the_rounds_under_it_are_played_again(tmp_path):
    last = len(FORMAT_1.splitlines(keepends=True)[-1])
    assert steps_in(FORMAT_1[:-5], tmp_path, secure=True) == [2, 4]  # torn
    assert steps_in(FORMAT_1[:-last] + "\0" * last, tmp_path) == [2, 4]
    for zeros, secure in [(1, True), (last, True), (last + 1, False)]:
        with pytest.raises(InputError, match=r"ledger\.jsonl is damaged"):
            steps_in(FORMAT_1[:-zeros] + "\0" * zeros, tmp_path, secure)


@pytest.mark.parametrize("steps", [1, 7])
def test_a_long_runs_epsilon_is_a_close_bound_that_the_accountant_is_rarely_asked_for(steps):
    terms = Terms(1.0, 1e-5, None, 40.0, False, 0)
    plan = SampleLevel(terms, UniformSampler(0, 1, 1), np.array([5]), batch_size=5, steps=steps)
    plan.allow(range(1, 3001))
    shown = {}
    for round in range(1, 3001):
        plan.charge(round, [0])
        shown[round] = plan.running_epsilon()
    for round in 1, 255, 256, 257, 1025, 2049, 2999, 3000:
        exact = accounting.epsilon(1.0, 40.0, round * steps, 1e-5)
        assert exact <= shown[round] <= (exact if round <= 256 or round == 3000 else 1.01 * exact)
    assert len({shown[round] for round in range(1025, 2049)}) == 128
