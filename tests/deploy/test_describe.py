"""The cohort table, and a site's checks of its own table."""

import logging

import numpy as np
import pandas as pd
import pytest

from fedsim.cli import deploy
from fedsim.deploy import protocol
from fedsim.deploy.answers import as_table
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.site import join, table_checks
from fedsim.errors import InputError, RunError
from fedsim.privacy import accounting
from tests.deploy.clinics import FIRST, clinics, describe, releases, set_terms, table
from tests.deploy.clinics import seeded_secrets as seeded_secrets
from tests.deploy.test_faults import gone

PRIVATE = {"privacy": {"level": "sample", "epsilon": 3.0}}


def truth(rows):
    found = {
        ("", "rows", ""): len(rows),
        ("ward", "share missing", ""): (rows["ward"] == "").mean(),
    }
    for name in "age", "dose":
        found[name, "mean", ""] = rows[name].mean()
        found[name, "standard deviation", ""] = rows[name].std()
        found[name, "share missing", ""] = rows[name].isna().mean()
    for name, category in ("ward", "east"), ("ward", "=west"), ("ill", "no"), ("ill", "yes"):
        found[name, "count", category.replace("=", "'=")] = (rows[name] == category).sum()
    return found


def groups():
    return {name: table(name) for name in FIRST} | {"all sites": pd.concat(map(table, FIRST))}


def test_without_privacy_the_table_is_pandas(post, tmp_path):
    federation = clinics(post, tmp_path)
    found = describe(federation)
    for site, rows in groups().items():
        for key, value in truth(rows).items():
            rounding = 5e-3 if key[1] in ("mean", "standard deviation") else 1e-12
            assert found.loc[(site, *key), "value"] == pytest.approx(value, rel=rounding)
    assert [(each.level, each.noise_multiplier) for each in releases(federation, "ash")] == [
        (None, 0)
    ]
    lines = [line.split() for line in as_table(federation.home / "out.csv").splitlines()]
    assert lines[:2] == [[*FIRST, "all", "sites"], ["rows", "400", "500", "600", "1,500"]]


def test_no_small_count_leaves_or_follows_from_the_others(post, tmp_path):
    ash, elm = table("ash"), table("elm")
    ash["ward"] = ["=west"] * 2 + [""] * 30 + ["east"] * 368
    ash["age"] = [1.0] * 3 + [0.0] * 397
    federation = clinics(post, tmp_path, tables={"ash": ash, "elm": elm[:4]})
    found = describe(federation)
    told = {
        n: protocol.facts(r.content) for n, m, r in federation.sent if "counts" in str(r.content)
    }
    assert (told["ash"]["counts"][3], told["ash"]["moments"][0]) == ([None, 368, None], None)
    assert {cell for each in told["elm"]["counts"] for cell in each} == {None}
    assert told["elm"]["moments"] == [None, None]
    west = found.loc["all sites", "ward", "count", "'=west"]
    assert (west["value"], west["note"]) == ((table("oak")["ward"] == "=west").sum(), "at least")


def test_under_terms_it_is_noised_as_stated_and_paid_for_before_it_leaves(post, tmp_path):
    federation, paid = clinics(post, tmp_path, PRIVATE), []

    def note(name, message, reply):
        if name == "ash" and message.metadata.message_type == protocol.DESCRIBE:
            paid.append(len(releases(federation, name)))
        return reply

    federation.meddle = note
    with pytest.raises(InputError, match=r"--epsilon: the terms of 'ash', 'elm', 'oak' allow only"):
        describe(federation)
    found = describe(federation, 2.0)
    assert paid == [1, 2, 3, 4]
    (sigma,) = {each.noise_multiplier for each in releases(federation, "ash")}
    assert 1.98 <= accounting.epsilon(1, sigma, 4, 1e-5) <= 2
    # The rows and four columns are counted in one query.
    assert found.loc["ash", "", "rows", ""]["noise"] == pytest.approx(sigma * 5**0.5)
    errors = [
        (cell["value"] - value) / cell["noise"]
        for site, rows in groups().items()
        for key, value in truth(rows).items()
        for cell in [found.loc[(site, *key)]]
    ]
    assert 0.2 < np.nanmedian(np.abs(errors)) < 1.6 and np.isnan(errors).mean() < 0.3

    with pytest.raises(RunError, match="these statistics would pass its budget of epsilon 3"):
        describe(federation, 2.5)
    assert len(releases(federation, "ash")) == 4  # and not a part of the second table


def asked_again(federation, name, **changes):
    message = next(
        m for n, m, _ in federation.sent[::-1] if n == name and "query" in str(m.content)
    )
    facts = {k: v for k, v in (protocol.facts(message.content) | changes).items() if v is not None}
    message.content = protocol.with_facts(message.content, **facts)
    return federation.answer(name, message)


def test_a_site_goes_by_its_own_terms_and_its_own_sensitivity(post, tmp_path):
    federation = clinics(post, tmp_path, PRIVATE)
    describe(federation, 0.5, only=["ash"])
    assert releases(federation, "elm") == []
    # Sixteen times the same column, in bins that are empty.
    query = {"kind": "histograms", "columns": [0] * 16, "edges": [list(range(-300, 0))] * 16}
    reply = asked_again(federation, "ash", query=query, noise_multiplier=5.0)
    noise = np.reshape(protocol.facts(reply.content)["noised"], (16, -1))[:, :-1]
    assert noise.std() == pytest.approx(5 * 4, rel=0.06)
    for change, reason in [
        ({"noise_multiplier": 0.0}, "it requires noise"),
        ({"noise_multiplier": 1e-3}, "would pass its budget"),
        ({"noise_multiplier": 50.0, "query": query | {"columns": [99] * 16}}, "names a column"),
        ({"query": {"kind": "rows"}}, "not one of fedsim's"),
        ({"query": None}, "it requires noise"),
    ]:
        assert reason in asked_again(federation, "ash", **change).error.reason
    assert len(releases(federation, "ash")) == 5


def test_a_lost_answer_is_not_asked_for_again(post, tmp_path):
    federation = clinics(post, tmp_path, PRIVATE)
    federation.meddle = lambda n, m, r: gone(m) if n == "ash" and "query" in str(m.content) else r
    sites = describe(federation, 1.0).index.unique("site")
    assert (set(sites), len(releases(federation, "ash"))) == ({"elm", "oak", "all sites"}, 1)


@pytest.mark.parametrize(("epsilon", "reason"), [(None, "no exact figures"), (9.0, "a budget")])
def test_a_site_that_insists_on_masks_gives_no_figures_of_its_own(epsilon, reason, post, tmp_path):
    federation = clinics(post, tmp_path, {"server.secure_aggregation": True})
    with pytest.raises(RunError, match=f"it requires secure aggregation.*{reason}"):
        describe(federation, epsilon)
    assert releases(federation, "ash") == []


def test_nothing_is_spent_at_the_local_level(post, tmp_path, caplog):
    federation = clinics(post, tmp_path, PRIVATE)
    set_terms(federation, "ash", '[privacy]\nlevel = "local"')
    assert "ash" not in describe(federation, 1.0).index.unique("site")
    assert "Not asked: 'ash'" in caplog.text and releases(federation, "ash") == []


def test_a_person_counts_once(post, tmp_path):
    tables = {name: table(name).assign(who=lambda t: t.index // 4) for name in FIRST}
    settings = {"data.person_column": "who", "privacy": {"level": "sample", "epsilon": 30.0}}
    federation = clinics(post, tmp_path, settings, tables=tables)
    persons = describe(federation, 20.0).loc["oak", "", "persons", ""]
    assert abs(persons["value"] - 150) < 6 * persons["noise"] + 1 < 15
    assert all(each.of_persons for each in releases(federation, "oak"))


def warnings_at(federation, name, caplog):
    caplog.clear()
    site = SiteFolder.open(federation.site(name))
    own = federation.experiment.updated({"data.schema": str(site.path / "schema.json")})
    join._check_data(site, own, str(federation.data[name]))
    own = (each for each in caplog.records if each.name == table_checks.__name__)
    return " ".join(each.getMessage() for each in own if each.levelno == logging.WARNING)


def test_a_site_is_warned_of_its_own_table(post, tmp_path, caplog, monkeypatch):
    ash = table("ash").assign(dose=lambda t: t["dose"] / 1000, patient_id=lambda t: t.index // 2)
    ash["ward"] = ["east"] * 100 + ["north"] * 300
    elm = table("elm").assign(age=0, patient_id=lambda t: t.index)
    federation = clinics(post, tmp_path, tables={"ash": ash, "elm": elm})
    said = warnings_at(federation, "ash", caplog)
    assert "'dose' may be in other units" in said and "'age'" not in said
    assert "in no category of the schema: 'ward' (75%)" in said
    assert "'patient_id' seems to name persons" in said
    assert warnings_at(federation, "elm", caplog).startswith("The same in every row: 'age'. If")
    assert warnings_at(federation, "oak", caplog) == ""
    monkeypatch.setattr(table_checks, "read_sets", None)
    assert "could not be checked" in warnings_at(federation, "oak", caplog)


def test_the_commands_refuse_before_anything_is_spent(post, tmp_path):
    server, out = clinics(post, tmp_path).home / "server", tmp_path / "new.csv"
    with pytest.raises(InputError, match="--epsilon must be above 0"):
        deploy.describe(server, float("nan"), None, out)
    with pytest.raises(InputError, match="exists already"):
        deploy.describe(server, 1.0, None, tmp_path / "ash.csv")
    with pytest.raises(InputError, match="Cannot write"):
        deploy.describe(server, 1.0, None, tmp_path / "nowhere" / "new.csv")
    with pytest.raises(InputError, match="is not a run folder"):
        deploy.evaluate(server, tmp_path)
    with pytest.raises(InputError, match="The server is not running"):
        deploy.describe(server, 1.0, None, out)
    assert not out.exists()
