"""Masks: what the server sees, and what a changed message ends in."""

import copy
import json
import shutil

import numpy as np
import pytest
from flwr.app import Error, Message
from scipy import stats
from typer.testing import CliRunner

from fedsim.cli.deploy import app
from fedsim.deploy import protocol
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.site import signing
from fedsim.deploy.site.masks import Masks
from fedsim.deploy.site.totals import describe_spend
from fedsim.errors import InputError, RunError
from fedsim.privacy.guarantee import rounded_up
from tests.deploy.post import zipped
from tests.deploy.test_agreement import assert_same_model
from tests.deploy.test_faults import in_round, with_parameters
from tests.deploy.test_site_privacy import releases, set_terms
from tests.privacy.test_shared_noise import SECURE, SHARED


def words(reply):
    return reply.content["masked"]["words"].numpy()


def exchanges(federation, name, round):
    return [(m, r) for who, m, r in federation.sent if who == name and in_round(m) == round]


def changed(message, **facts):
    message = copy.deepcopy(message)
    message.content = protocol.with_facts(
        message.content, **protocol.facts(message.content) | facts
    )
    return message


def refusal(federation, message):
    reply = federation.answer("ash", message)
    assert reply.error.code == protocol.DECLINED
    return reply.error.reason


@pytest.mark.parametrize("settings", [{}, {"client.method": "SCAFFOLD"}])
def test_deployed_simulated_and_unmasked_runs_agree(settings, post, simulate, tmp_path):
    federation = post(SECURE | settings)
    deployed, simulated = federation.deploy(), simulate(federation.experiment)
    assert_same_model(deployed, simulated)
    assert deployed.rounds["bytes_up"][0] == 3 * words(exchanges(federation, "ash", 1)[0][1]).nbytes
    shutil.move(tmp_path / "simulated", tmp_path / "masked")
    plain = simulate(federation.experiment.updated({"server.secure_aggregation": False}))
    assert_same_model(deployed, plain)
    assert deployed.summary["train_loss"] == pytest.approx(plain.summary["train_loss"], abs=1e-5)


def test_unequal_sites_mask_alike_though_each_has_its_own_noise(post):
    run = post(SECURE | {"privacy": {"level": "sample", "epsilon": 4.0}}).deploy()
    assert (run.summary["status"], run.rounds["clients"].min()) == ("finished", 3)


def test_a_site_whose_update_is_out_of_range_is_not_asked_to_train_again(post):
    federation = post(SECURE | {"client.optimizer.lr": 1e20})
    with pytest.raises(RunError):
        federation.deploy()
    assert len(exchanges(federation, "ash", 1)) == 1


def test_one_reply_or_two_look_uniform_and_all_three_sum_exactly(post, monkeypatch):
    federation, bare, seal = post(SECURE | {"model.hidden": [500]}), [], Masks.seal
    monkeypatch.setattr(Masks, "seal", lambda *given: bare.append(given[-1]) or seal(*given))
    federation.deploy()
    first, second = (
        [words(exchanges(federation, name, round)[0][1]) for name in federation.names]
        for round in (1, 2)
    )
    assert np.array_equal(sum(first), sum(bare[:3]))
    assert list(exchanges(federation, "ash", 1)[0][1].content) == ["masked"]

    def chance(values):
        return stats.chisquare(np.bincount(values.view(np.uint8), minlength=256)).pvalue

    assert chance(bare[0]) < 1e-100
    for seen in *first, first[0] + first[1], first[0] - second[0]:
        assert chance(seen) > 1e-9  # the keys have no seed


def test_a_swapped_key_a_changed_roster_and_a_replayed_round_are_refused(post):
    federation = post(SECURE | {"rounds": 3})
    federation.deploy()
    ((old, _),), ((last, reply),) = (exchanges(federation, "ash", round) for round in (1, 3))
    spent, offers = releases(federation, "ash"), protocol.facts(last.content)["offers"]

    assert np.array_equal(words(federation.answer("ash", last)), words(reply))
    assert "past round 1" in refusal(federation, old)
    assert "another model or other terms" in refusal(federation, changed(last, total_weight=999))
    other = copy.deepcopy(last)
    with_parameters(lambda values: values + 1)(other)
    assert "another model or other terms" in refusal(federation, other)

    for swapped, reason in (
        (offers | {"elm": offers["elm"] | {"key": offers["oak"]["key"]}}, "elm did not sign"),
        (offers | {"elm": offers["oak"]}, "elm's fingerprint is not"),
        (offers | {"elm": None}, "elm did not sign"),
        (offers | {"ash": offers["oak"]}, "not the one that it holds"),
        ({name: offers[name] for name in ("ash", "elm")}, "roster is not"),
        (offers | {"yew": offers["oak"]}, "roster is not"),
    ):
        assert reason in refusal(federation, changed(last, round=4, offers=swapped))
    assert "not the one that it holds" in refusal(federation, changed(last, run="abc"))
    signing.approve(SiteFolder.open(federation.site("ash")), {"elm": "0" * 64})
    assert "roster has changed" in refusal(federation, changed(last, round=4))
    assert releases(federation, "ash") == spent


def test_a_lost_site_stops_the_round_which_resumes_with_the_same_bytes(post, simulate):
    federation = post(SECURE)

    def lose(name, message, reply):
        is_lost = name == "oak" and in_round(message) == 2
        return Message(Error(0, "it is gone"), reply_to=message) if is_lost else reply

    federation.meddle = lose
    with pytest.raises(RunError, match="cannot go on without client oak: it is gone"):
        federation.deploy()
    federation.meddle = lambda name, message, reply: reply
    assert_same_model(federation.deploy(resume=True), simulate(federation.experiment))
    for name, count in ("ash", 2), ("oak", 4):
        replies = [words(reply).tobytes() for _, reply in exchanges(federation, name, 2)]
        assert (len(replies), len(set(replies))) == (count, 1)
        # Two updates, and the scores at each of the two stops.
        assert [each.round for each in releases(federation, name)] == [1, 2, 1, 2]


def test_a_reply_from_an_earlier_round_gives_no_model(post):
    federation = post(SECURE)

    def replay(name, message, reply):
        if name == "oak" and in_round(message) == 2:
            reply.content = exchanges(federation, "oak", 1)[0][1].content
        return reply

    federation.meddle = replay
    with pytest.raises(RunError, match="masks do not cancel"):
        federation.deploy()
    assert len((federation.home / "run" / "rounds.csv").read_text().splitlines()) == 2


def test_masks_do_not_cancel_between_sites_that_were_given_other_settings(post):
    federation = post(SECURE | {"rounds": 1})
    federation.send(federation.experiment.updated({"client.optimizer.lr": 1e-20}))
    idle, answer = zipped(federation.app), federation.answer

    def divide(name, message):
        federation.bundle = None if name == "ash" else idle
        return answer(name, message)

    federation.answer = divide
    with pytest.raises(RunError, match="cancel"):
        federation.deploy()


def test_approvals_of_format_1_list_only_some_of_the_members(post):
    site = SiteFolder.open(post().site("ash"))
    stored = {"format": 1, "fingerprints": {"elm": "e" * 64}}
    (site.path / signing.APPROVED).write_text(json.dumps(stored))
    assert signing.members(site) == {"ash": None, "elm": "e" * 64, "oak": None}
    assert signing.approve(site, {}) == ["oak"]


def test_sites_make_their_own_keys_and_approve_each_other(post):
    federation = post({"rounds": 1})
    assert not list(federation.home.rglob(signing.KEY))

    def command(verb, name, *rest):
        given = [verb, str(federation.site(name)), *rest]
        return CliRunner().invoke(app, given, catch_exceptions=False).output.strip()

    with pytest.raises(InputError, match="no signing key"):
        federation.deploy(SECURE, out="no keys")
    lines = [command("fingerprint", name) for name in federation.names]
    assert command("approve", "ash", lines[1]) == "Yet to approve: oak."
    with pytest.raises(InputError, match="has not approved oak"):
        federation.deploy(SECURE, out="not approved")
    for pair, reason in ("yew=0", "No site"), ("oak=12", "64 of"), ("oak" + lines[1][3:], "same"):
        with pytest.raises(InputError, match=reason):
            command("approve", "ash", pair)
    for name in federation.names:
        assert command("approve", name, *lines) == "Every site is approved."
    assert federation.deploy(SECURE).summary["status"] == "finished"


def test_shared_noise_has_both_epsilons_in_the_ledger_and_keeps_to_the_sites_terms(post, simulate):
    federation = post(SHARED)
    run = federation.deploy()
    assert run.summary["epsilon"] == simulate(federation.experiment).summary["epsilon"]
    server = rounded_up(run.summary["epsilon"])
    everyone = run.summary["privacy"]["guarantee"]["If all other sites collude"].split()[1]
    told = describe_spend(SiteFolder.open(federation.site("ash")))
    assert f"{server} against the server, and {everyone} if all other sites collude" in told
    line = json.loads((federation.site("ash") / "ledger.jsonl").read_text().splitlines()[-1])
    assert (line["honest_sites"], line["noise_multiplier"], line["sample_rate"]) == (3, 2, 0.5)

    with pytest.raises(InputError, match=r"requires server\.secure_aggregation"):
        federation.deploy({"server.secure_aggregation": False, "privacy.noise": "independent"}, "b")
    budget = f'[privacy]\nlevel = "sample"\nepsilon = {everyone}\n'
    for terms, reason in (
        ("", "allow no shared noise"),
        ("honest_sites = 2", "honest_sites up to 2"),
        ("honest_sites = 3", "would pass the budget of ash"),
    ):
        set_terms(federation, "ash", budget + terms)
        with pytest.raises((InputError, RunError), match=reason):
            federation.deploy({"rounds": 1}, out=reason)
    set_terms(federation, "ash", budget + 'honest_sites = 3\nagainst = "server"')
    assert federation.deploy({"rounds": 1}, out="last").summary["status"] == "finished"
