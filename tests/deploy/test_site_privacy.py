"""The site has the last word."""

import itertools
import json

import pytest

from fedsim.deploy import protocol
from fedsim.deploy.folders import SiteFile, SiteFolder
from fedsim.deploy.outline import Outline
from fedsim.deploy.site.ledger import Release, SiteLedger
from fedsim.deploy.site.totals import describe_spend
from fedsim.errors import InputError
from fedsim.privacy import accounting
from tests.deploy.post import CODE
from tests.deploy.test_faults import gone, in_round

LOCAL = {"privacy": {"level": "local", "epsilon": 3.0}}


def releases(federation, name):
    return SiteLedger(federation.site(name) / "ledger.jsonl").releases


def set_terms(federation, name, terms):
    file = federation.site(name) / "site.toml"
    file.write_text(file.read_text().partition("[privacy]")[0] + terms)


@pytest.mark.parametrize(
    ("privacy", "reason"),
    [
        (None, 'it requires privacy.level = "local"'),
        ({"level": "client", "epsilon": 1.0}, 'it requires privacy.level = "local"'),
        ({"level": "sample", "epsilon": 1.0}, 'it requires privacy.level = "local"'),
        ({"level": "local", "noise_multiplier": 0.0}, "it requires noise"),
        ({"level": "local", "epsilon": 3.5}, "privacy.epsilon is above its budget of 3"),
    ],
)
def test_a_weaker_run_is_declined_at_the_start(privacy, reason, post):
    federation = post(LOCAL)
    with pytest.raises(InputError, match=f"ash, elm, oak: it declines, as {reason}"):
        federation.deploy({"privacy": privacy})
    assert releases(federation, "ash") == []


def test_the_budget_adds_up_over_runs_and_no_setting_lifts_it(post, caplog):
    federation = post({"privacy": {"level": "local", "noise_multiplier": 4.0}})
    budget = accounting.epsilon(1, 4, 3, 1e-5) + 0.01  # three rounds
    set_terms(federation, "elm", f'[privacy]\nlevel = "local"\nepsilon = {budget}')
    first = federation.deploy()
    second = federation.deploy({"privacy.delta": 0.1, "privacy.secure": False}, out="second")
    assert first.rounds["clients"].tolist() + second.rounds["clients"].tolist() == [3, 3, 3, 2]
    assert "elm: it declines, as this round would pass its budget" in caplog.text
    assert [release.round for release in releases(federation, "elm")] == [1, 2, 1]
    assert "It has spent 1.69" in describe_spend(SiteFolder.open(federation.site("elm")))


def test_a_server_that_skips_the_joining_gets_no_further(post):
    federation = post(LOCAL | {"rounds": 1})
    federation.deploy()
    name, message, _ = next(each for each in federation.sent if in_round(each[1]))
    asked = protocol.facts(message.content)
    for change in ({}, {"noise_multiplier": 0.0}, {"noise_multiplier": float("nan")}):
        message.content = protocol.with_facts(message.content, **asked | change | {"planned": -5})
        assert federation.answer(name, message).has_error()
    assert len(releases(federation, name)) == 1


@pytest.mark.parametrize(("level", "told"), [("sample", {"train": 16}), ("local", {})])
def test_nothing_leaves_but_the_noised_update(level, told, post):
    federation = post({"privacy": {"level": level, "noise_multiplier": 1.0}, "rounds": 1})
    run = federation.deploy()
    replies = (reply.content for name, _, reply in federation.sent if name == "ash")
    joined, budget, trained, scored, spent = replies
    assert (list(joined), protocol.facts(joined)) == (["fedsim"], told)
    assert (list(budget), list(protocol.facts(budget))) == (["fedsim"], ["steps", "has_room"])
    assert list(trained) == ["arrays", "metrics"]
    assert dict(trained["metrics"]) == {"num-examples": told.get("train", 1)}
    assert (list(scored), protocol.facts(scored)) == (["fedsim"], {})
    assert (list(spent), protocol.facts(spent)["level"]) == (["fedsim"], level)
    assert run.summary["train_examples"] == (79 if told else None)
    assert run.summary["test_loss"] is run.summary["train_loss"] is None


def test_both_ledgers_have_a_round_before_its_update_arrives_and_keep_a_lost_one(post):
    federation = post({"privacy": {"level": "sample", "noise_multiplier": 1.0}})
    seen = []

    def lose(name, message, reply):
        if name != "oak" or not in_round(message):
            return reply
        last = (federation.home / "run" / "ledger.jsonl").read_text().splitlines()[-1]
        seen.append((releases(federation, name)[-1].round, json.loads(last)))
        return gone(message) if in_round(message) == 1 else reply

    federation.meddle = lose
    run = federation.deploy()
    assert seen == [(n, {"round": n, "accounts": [0, 1, 2], "steps": [2, 3, 5]}) for n in (1, 2)]
    assert SiteLedger(federation.site("oak") / "ledger.jsonl").spend("sample") == {(8 / 42, 1): 10}
    assert run.clients["epsilon"][2] == accounting.epsilon(8 / 42, 1, 10, 1e-5)


@pytest.mark.parametrize(("min_replies", "charged"), [(2, [0, 1]), (3, [])])
def test_nobody_is_charged_for_a_round_that_cannot_reach_them(min_replies, charged, post):
    limits = {"deploy.min_replies": min_replies, "deploy.round_seconds": 2.0}
    federation = post({"privacy": {"level": "local", "noise_multiplier": 1.0}, **limits})

    def leave(name, message, reply):
        if name == "oak" and in_round(message):
            federation.nodes = {n: site for n, site in federation.nodes.items() if site != "oak"}
        return reply

    federation.meddle = leave
    federation.deploy()
    lines = (federation.home / "run" / "ledger.jsonl").read_text().splitlines()[1:]
    assert [json.loads(line)["accounts"] for line in lines] == [[0, 1, 2], charged]
    assert [len(releases(federation, name)) for name in ("ash", "oak")] == [1 + bool(charged), 1]


def test_scores_that_leave_are_in_the_ledger_and_end_any_claim(post):
    federation = post(LOCAL | {"rounds": 1})
    set_terms(federation, "ash", "")
    federation.deploy()
    site = SiteFolder.open(federation.site("ash"))
    assert "It has spent" in describe_spend(site)
    *_, message, _ = (message for name, message, _ in federation.sent if name == "ash")
    federation.send(federation.experiment.updated({"privacy": None}))
    assert "test" in protocol.facts(federation.answer("ash", message).content)
    assert [release.level for release in releases(federation, "ash")] == ["local", None]
    assert "No epsilon covers it" in describe_spend(site)


@pytest.mark.parametrize("first", ["answers", "fails", "is away"])
def test_at_the_client_level_a_late_site_is_included_whatever_another_does(first, post):
    privacy = {"level": "client", "noise_multiplier": 1.0}
    federation = post({"privacy": privacy, "rounds": 1, "deploy.round_seconds": 3.0})
    everyone, looks = federation.get_nodes, itertools.count()

    def nodes():
        if len(federation.sent) < 3:  # they are still joining
            return everyone()
        names = ["elm", "oak"] * (next(looks) > 1) + ["ash"] * (first != "is away")
        return [node for node in everyone() if node.name in names]

    def meddle(name, message, reply):
        return gone(message) if (first, name, in_round(message)) == ("fails", "ash", 1) else reply

    federation.get_nodes, federation.meddle = nodes, meddle
    assert federation.deploy().rounds["clients"].tolist() == [2 + (first == "answers")]


def test_the_servers_hooks_may_follow_only_a_public_set(post, tmp_path):
    for name in ("own", "theirs", "public"):
        rows = (
            f"{'C' if name == 'public' else 'AB'[n % 2]},{n},{'ny'[n > 9]}\n" for n in range(20)
        )
        (tmp_path / f"{name}.csv").write_text("site,x,y\n" + "".join(rows))
    label = {"name": "y", "type": "category", "categories": ["n", "y"]}
    schema = {"format": 1, "label": label, "features": [{"name": "x", "type": "number"}]}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    own = str(tmp_path / "own.csv")
    data = {"source": own, "schema": str(tmp_path / "schema.json"), "client_column": "site"}
    settings = LOCAL | {
        "data": data,
        "server.callbacks": [{"name": "KeepBest", "monitor": "test_loss"}],
    }
    for sites in ((), ("A", "B")):
        with pytest.raises(InputError, match="nothing may pick the model by it"):
            post(settings | {"data.test": str(tmp_path / "theirs.csv")}, sites=sites)
    federation = post(settings | {"data.test": str(tmp_path / "public.csv")})
    assert Outline.read(federation.app).public == ("test",)


def test_a_site_whose_data_changed_sits_out(post, caplog):
    federation = post({"privacy": {"level": "sample", "noise_multiplier": 1.0}, "rounds": 1})
    federation.deploy()
    file = federation.site("ash") / "experiment.toml"
    file.write_text(file.read_text().replace("[data]", "[data]\ntest_fraction = 0.5"))
    assert federation.deploy({"rounds": 2}, resume=True).rounds["clients"].tolist() == [3, 2]
    assert "ash: it declines, as its number of examples has changed" in caplog.text
    assert len(releases(federation, "ash")) == 1


@pytest.fixture
def ledger_file(tmp_path):
    SiteLedger.create(tmp_path / "ledger.jsonl")
    return tmp_path / "ledger.jsonl"


def test_a_torn_line_is_dropped_and_levels_stay_apart(ledger_file):
    SiteLedger(ledger_file).charge(Release("a", 1, "sample", 0.1, 2.0, 7))
    ledger_file.write_bytes(ledger_file.read_bytes() + b'{"run": "a", "rou')
    SiteLedger(ledger_file).charge(Release("b", 1, "sample", 0.1, 2.0, 3))
    SiteLedger(ledger_file).charge(Release("c", 1, "local", 1.0, 2.0, 1))
    assert SiteLedger(ledger_file).spend("sample") == {(0.1, 2.0): 10}


def test_a_whole_last_line_counts_without_its_newline(ledger_file):
    SiteLedger(ledger_file).charge(Release("a", 1, "sample", 0.1, 2.0, 7))
    ledger_file.write_text(ledger_file.read_text().rstrip())
    ledger = SiteLedger(ledger_file)
    for round in (2, 3):
        ledger.charge(Release("a", round, "sample", 0.1, 2.0, 1))
    assert SiteLedger(ledger_file).spend("sample") == {(0.1, 2.0): 9}


def test_a_site_that_changed_its_level_is_told_what_each_figure_leaves_out(ledger_file):
    site = SiteFolder(ledger_file.parent, SiteFile(format=1, name="ash", server="127.0.0.1:1"))
    SiteLedger(ledger_file).charge(Release("a", 1, "local", 1.0, 2.0))
    assert "Neither figure" not in describe_spend(site)
    SiteLedger(ledger_file).charge(Release("b", 1, "sample", 1.0, 2.0))
    assert "Neither figure covers" in describe_spend(site)


@pytest.mark.parametrize(
    "content",
    [None, b"", b'{"format": 1}\nnonsense\n', b'{"format": 1}\n{"steps": 1}\n'],
)
def test_a_missing_or_damaged_ledger_is_no_fresh_start(content, ledger_file):
    ledger_file.unlink() if content is None else ledger_file.write_bytes(content)
    with pytest.raises(InputError, match="spend is unknown"):
        SiteLedger(ledger_file)


def test_an_allowance_does_not_outlive_its_budget(ledger_file):
    ledger, release = SiteLedger(ledger_file), Release("a", 1, "local", 1.0, 4.0)
    assert ledger.affords(release, 100, 20.0, 1e-5)
    assert not ledger.affords(release, 100, 0.5, 1e-5)


def test_a_site_whose_rows_make_the_model_raise_answers_as_any_other(post, caplog):
    """Even its first rows, on which a model would be tried, and those that it holds out."""
    privacy = {"level": "sample", "noise_multiplier": 1.0}
    federation = post({"model": f"{CODE}:Choosy", "privacy": privacy})
    assert federation.deploy().rounds["clients"].tolist() == [3, 3]
    assert not any(reply.has_error() for *_, reply in federation.sent)
    assert "count as zero" in caplog.text and "test rows are not scored" in caplog.text


def test_a_site_keeps_the_rules_that_a_run_began_with(post):
    federation = post({"privacy": {"level": "sample", "noise_multiplier": 1.0}})
    name = federation.deploy().summary["deployed"]
    note = federation.site("oak") / "runs" / f"{name}.json"
    assert json.loads(note.read_text()) == {"format": 1, "data_rules": "private"}
    site = SiteFolder.open(federation.site("oak"))
    assert "may not hold" not in describe_spend(site)
    note.unlink()
    assert "may not hold" in describe_spend(site)


@pytest.fixture
def with_own_files(post, tmp_path):
    label = {"name": "y", "type": "category", "categories": ["0", "1"]}
    schema = {"format": 1, "label": label, "features": [{"name": "x", "type": "number"}]}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    (file := tmp_path / "rows.csv").write_text(
        "x,y\n" + "".join(f"{n},{n % 2}\n" for n in range(900))
    )
    data = {"source": str(file), "schema": str(tmp_path / "schema.json")}
    return post({"data": data, "rounds": 1}, data={"a": file, "b": file}, sites=["a", "b"])


SAMPLE = {"privacy": {"level": "sample", "noise_multiplier": 1.0}, "client.batch_size": 900}


def test_no_seed_of_the_servers_counts_other_rows(with_own_files):
    runs = [with_own_files.deploy(SAMPLE | {"seed": seed}, out=str(seed)) for seed in range(4)]
    (count,) = {run.summary["train_examples"] for run in runs}
    assert count == pytest.approx(0.8 * 1800, abs=100)
    keys = {(with_own_files.site(name) / "hold-out.key").read_text() for name in "ab"}
    assert len(keys) == 2


def test_a_private_run_cannot_take_the_name_and_rules_of_a_plain_one(with_own_files):
    with_own_files.deploy()
    plain = protocol.facts(with_own_files.sent[-1][1].content)["run"]
    with_own_files.deploy(SAMPLE, out="private")
    name, message, _ = [each for each in with_own_files.sent if in_round(each[1])][-1]
    asked = protocol.facts(message.content) | {"run": plain, "examples": None}
    message.content = protocol.with_facts(message.content, **asked)
    assert "began without privacy" in with_own_files.answer(name, message).error.reason
