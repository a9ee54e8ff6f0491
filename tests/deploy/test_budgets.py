"""A new run learns whether the sites can pay for it before it spends anything."""

import pytest

from fedsim.deploy import protocol
from fedsim.deploy.server import server_app
from fedsim.deploy.site import worker
from fedsim.deploy.site.ledger import Release, SiteLedger
from fedsim.errors import RunError
from fedsim.privacy import accounting
from tests.deploy.clinics import FIRST, clinics, describe, releases, set_terms, table
from tests.deploy.clinics import seeded_secrets as seeded_secrets

FIVE_ROUNDS = {"privacy": {"level": "local", "noise_multiplier": 4.0}, "rounds": 5}


def allow(federation, name, rounds):
    budget = accounting.epsilon(1, 4, rounds, 1e-5) + 0.01
    set_terms(federation, name, f'[privacy]\nlevel = "local"\nepsilon = {budget}')


@pytest.mark.parametrize(
    ("affordable", "min_replies", "clients"),
    [
        ((5, 5, 5), 3, [3, 3, 3, 3, 3]),
        ((5, 5, 1), 2, [3, 2, 2, 2, 2]),
        ((3, 3, 3), 1, [3, 3, 3, 0, 0]),
        ((5, 5, 2), 3, None),
        ((2, 2, 2), 1, None),
    ],
)
def test_only_a_run_that_would_fail_is_stopped(affordable, min_replies, clients, post, caplog):
    federation = post(FIVE_ROUNDS | {"deploy": {"min_replies": min_replies}})
    for name, rounds in zip(FIRST, affordable, strict=True):
        allow(federation, name, rounds)
    if clients:
        assert federation.deploy().rounds["clients"].tolist() == clients
        assert ("would pass the budget of" in caplog.text) == (min(affordable) < 5)
        return
    with pytest.raises(RunError, match=r"budget of .*oak \(0 of 1\.3\d* spent\), and so could not"):
        federation.deploy()
    assert not any(releases(federation, name) for name in FIRST)


def test_a_run_that_a_callback_may_end_begins(post, tmp_path):
    table("yew").to_csv(public := tmp_path / "public.csv", index=False)
    stopping = {"name": "EarlyStopping", "patience": 1, "min_delta": 1e9}
    server = {"evaluate_every": 1, "callbacks": [stopping]}
    settings = FIVE_ROUNDS | {"server": server, "data.validation": str(public)}
    federation = clinics(post, tmp_path, settings)
    for name in FIRST:
        allow(federation, name, 2)
    assert federation.deploy().rounds["clients"].tolist() == [3, 3]


def test_a_conflict_of_units_is_not_taken_for_a_lack_of_room(post):
    federation = post({"privacy": {"level": "sample", "epsilon": 3.0}, "rounds": 1})
    for name in FIRST:
        ledger = SiteLedger(federation.site(name) / "ledger.jsonl")
        ledger.charge(Release("0", 1, "sample", 0.1, 9.0, of_persons=True))
    with pytest.raises(RunError, match="one budget cannot cover runs with and without"):
        federation.deploy()


def test_no_budget_is_staked_on_a_site_that_is_away(post, monkeypatch, caplog):
    monkeypatch.setattr(server_app, "PATIENCE_SECONDS", 0.1)
    federation = post(FIVE_ROUNDS | {"deploy": {"min_replies": 1}})
    for name in FIRST:
        allow(federation, name, 2)
    federation.connect(["ash", "elm"])
    with pytest.raises(RunError, match="could not finish"):
        federation.deploy()
    assert not any(releases(federation, name) for name in FIRST)
    assert "not known: client oak: it is not connected" in caplog.text


def test_a_site_that_does_not_know_the_question_still_trains(post, monkeypatch, caplog):
    monkeypatch.delitem(worker._WORDS, protocol.BUDGET)
    assert post(FIVE_ROUNDS).deploy().rounds["clients"].tolist() == [3] * 5
    assert "not known: clients ash, elm, oak: it declines" in caplog.text


def test_after_a_cohort_table_not_even_the_scales_are_paid_for(post, tmp_path):
    privacy = {"level": "sample", "epsilon": 8.0, "statistics_epsilon": 3.0}
    federation = clinics(post, tmp_path, {"privacy": privacy, "rounds": 4}, scales={})
    describe(federation, 6.5)
    before = releases(federation, "ash")
    with pytest.raises(RunError, match=r"ash \(6\.\d+ of 8 spent\).* Lower privacy\.epsilon"):
        federation.deploy()
    assert releases(federation, "ash") == before
    assert federation.deploy({"privacy.epsilon": 3.7}).rounds["clients"].tolist() == [3] * 4
