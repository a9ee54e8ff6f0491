"""Who trained and what they spent, the page for an ethics board, and the forecast with no data."""

import html
import json
import re
import shutil

import pytest

import fedsim
from fedsim.cli.privacy import _forecast
from fedsim.deploy.forecast import lacks_data
from fedsim.deploy.site.ledger import Release, SiteLedger
from fedsim.errors import InputError
from fedsim.privacy import accounting
from fedsim.results.report.ethics import write_ethics_page
from fedsim.results.report.sites import sites_fact, sites_section
from tests.deploy.clinics import clinics, set_terms, table
from tests.deploy.post import CODE
from tests.deploy.test_faults import gone, in_round

SAMPLE = {"privacy": {"level": "sample", "noise_multiplier": 2.0}}
LOCAL = {"privacy": {"level": "local", "noise_multiplier": 4.0}}
MASKED = {"server.secure_aggregation": True}
SHARED = SAMPLE | MASKED | {"privacy.noise": "shared", "client.steps": 1}


def page(run):
    text = write_ethics_page(run).read_text().partition("<body>")[2]
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", text)).split())


@pytest.mark.parametrize("privacy", [SAMPLE, LOCAL], ids=["sample", "local"])
def test_only_sites_whose_updates_were_used_count_as_trained(privacy, post, monkeypatch):
    monkeypatch.setattr("fedsim.deploy.server.server_app.PATIENCE_SECONDS", 0.01)
    federation = post(privacy | {"deploy.min_replies": 1})
    federation.nodes = {node: name for node, name in federation.nodes.items() if name != "ash"}
    federation.meddle = lambda name, m, reply: gone(m) if name == "elm" and in_round(m) else reply
    run = federation.deploy()
    assert run.clients[["client", "rounds"]].to_numpy().tolist() == [
        *(["ash", 0], ["elm", 0], ["oak", 2])
    ]
    fact, rows = sites_fact(run), sites_section(run).lead.rows
    assert fact.value == "1 of 3"
    assert [row[1] for row in rows[1:]] == [
        *("0 of 2 rounds; it failed, declined or was away", "2 of 2 rounds")
    ]
    if privacy is SAMPLE:
        assert (fact.detail, rows[0][1]) == (
            "with 42 rows to train on",
            "none: absent from the start",
        )
        assert run.clients["examples"].isna().tolist() == [True, False, False]
    else:
        assert fact.detail == "" and run.clients["examples"].isna().all()
        assert run.rounds["examples"].isna().all()


def test_a_site_that_sat_out_is_told_apart(post):
    budget = accounting.epsilon(8 / 16, 2, 4, 1e-5) + 0.01  # two of the smallest site's rounds
    federation = post({"rounds": 3, "privacy": SAMPLE["privacy"] | {"epsilon": budget}})
    parts = [row[1] for row in sites_section(federation.deploy()).lead.rows]
    assert parts[0] == "2 of 3 rounds; its budget then ran out" and parts[2] == "3 of 3 rounds"


def test_each_sites_spend_is_that_of_all_its_runs(post):
    federation = post(SAMPLE)
    federation.deploy()
    run = federation.deploy(out="second")
    oak = run.summary["sites"][2]
    assert oak["epsilon"] == accounting.epsilon(8 / 42, 2, 10, 1e-5)
    assert oak["spend"]["epsilon"] == accounting.epsilon(8 / 42, 2, 20, 1e-5)
    set_terms(federation, "oak", "")
    for name in "ash", "elm":
        set_terms(federation, name, "")
    assert "no limit: some left with no noise" in page(federation.deploy({"privacy": None}, "bare"))


def test_at_the_local_level_the_totals_show_nothing_of_a_sites_size(post, tmp_path):
    federation = clinics(post, tmp_path, SAMPLE | {"rounds": 1}, tables={"ash": table("ash")[:9]})
    federation.deploy()
    for name in federation.names:
        set_terms(federation, name, '[privacy]\nlevel = "local"')
    ash, elm, oak = (s["spend"] for s in federation.deploy(LOCAL, "local").summary["sites"])
    assert ash == elm == oak
    assert (ash["epsilon"], ash["gap"]) == (accounting.epsilon(1, 4, 1, 1e-5), "other level")


@pytest.mark.parametrize(
    ("settings", "said", "unsaid"),
    [
        (
            {},
            ["with no noise.", "None. No noise", "exact totals"],
            ["Epsilon limits", "encrypted so"],
        ),
        (MASKED, ["no noise, and encrypted", "No epsilon.", "exact totals"], ["site by site"]),
        (SAMPLE, ["noise that the site added", "exact number of rows"], ["training loss"]),
        (LOCAL, ["replaced by any other", "site by site"], ["exact", "Training rows"]),
        (SHARED, ["share of the noise", "If all other sites collude", "others collude"], []),
        (
            {"privacy": {"level": "client", "noise_multiplier": 1.0}},
            ["with no noise.", "The server is trusted", "ash secret"],
            ["of 2 rounds", "Training rows"],
        ),
    ],
    ids=["plain", "masked", "sample", "local", "shared", "client"],
)
def test_the_page_says_what_left(settings, said, unsaid, post):
    text = page(post(settings).deploy())
    assert [words for words in said if words not in text] == []
    assert [words for words in (*unsaid, "simulation", "diagnostic") if words in text] == []


def test_an_earlier_deployed_run_gets_both_pages(post):
    path = post(SAMPLE).deploy().path
    summary = json.loads((path / "summary.json").read_text())
    del summary["sites"]
    (path / "summary.json").write_text(json.dumps(summary))
    assert re.search(r"oak 2 of 2 rounds 42 [\d.]+ not reported", page(fedsim.load_run(path)))


def test_a_site_that_no_epsilon_bounds_is_among_those_listed(post, monkeypatch):
    monkeypatch.setattr("fedsim.results.report.ethics.MOST_LISTED", 1)
    federation = post({"privacy": {"level": "sample", "noise_multiplier": 2.0}})
    SiteLedger(federation.site("oak") / "ledger.jsonl").charge(Release("0", 1, None))
    SiteLedger(federation.site("ash") / "ledger.jsonl").charge(Release("0", 1, "sample", 1.0, 1.0))
    assert re.findall(r"(\w+) 2 of 2 rounds", page(federation.deploy())) == ["oak"]


def forecast(file, settings=None):
    return _forecast(file, fedsim.Experiment.load(file).updated(settings or {}))


def test_a_forecast_needs_no_data_and_invents_no_size(post, tmp_path):
    privacy = {"level": "sample", "epsilon": 3.0, "statistics_epsilon": 1.0}
    federation = clinics(post, tmp_path, {"privacy": privacy}, scales={})
    alone = tmp_path / "alone"
    shutil.copytree(federation.site("ash"), alone, ignore=shutil.ignore_patterns("outline.json"))
    for folder in federation.home / "server" / "app", federation.site("ash"), alone:
        file = folder / "experiment.toml"
        answer = forecast(file, {"model.name": f"{tmp_path}/unapproved.py:model"})
        assert answer["needs_sizes"] == ["noise_multiplier", "sample_rate", "steps"]
        assert not answer.keys() & answer["needs_sizes"]
        assert answer["guarantee"]["Guarantee"].startswith("At most epsilon 3 at delta 1e-05")
        assert "scales in schema.json" in answer["guarantee"]["Statistics"]
        assert forecast(file, SAMPLE)["epsilon"] is None
        assert forecast(file, LOCAL)["epsilon"] == accounting.epsilon(1, 4, 2, 1e-5)
    client = {
        "privacy": {"level": "client", "noise_multiplier": 1.0},
        "server.clients_per_round": 2,
    }
    nowhere = {"data.source": str(tmp_path / "nowhere/*.csv")}
    with pytest.raises(InputError, match="depends on the number of sites"):
        forecast(file, client | nowhere)
    answer = forecast(file, client | nowhere | {"data.clients": 8})
    assert answer["epsilon"] == accounting.epsilon(2 / 8, 1, 2, 1e-5)
    at_hand = fedsim.Experiment.load(file).updated({"data.source": str(tmp_path / "*.csv")})
    assert not lacks_data(file, at_hand)


def test_a_forecast_runs_none_of_the_experiments_code(post, tmp_path):
    file = post(SHARED).site("ash") / "experiment.toml"
    (trap := tmp_path / CODE.name).write_text("raise SystemExit")
    own = {"data.source": f"{trap}:rows", "client.optimizer": {"name": f"{trap}:optimizer"}}
    assert "depends on the sizes" in forecast(file, own)["guarantee"]["If all other sites collude"]
