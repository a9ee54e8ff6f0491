"""Scores at the sites after a run, and `privacy.statistics_epsilon` within one."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from fedsim.deploy import protocol
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.site import signing
from fedsim.errors import InputError, RunError
from fedsim.privacy import accounting
from tests.deploy.clinics import (
    FIRST,
    SCALES,
    add_yew,
    clinics,
    evaluate,
    releases,
    set_terms,
    table,
)
from tests.deploy.clinics import seeded_secrets as seeded_secrets
from tests.deploy.test_faults import in_round

STATISTICS = {"privacy": {"level": "sample", "epsilon": 8.0, "statistics_epsilon": 5.0}}


def by_hand(run, rows, scales=SCALES):
    """The accuracy and the AUC."""
    numbers = [((rows[n] - s["shift"]) / s["scale"]).fillna(0) for n, s in scales.items()]
    x = np.column_stack([*numbers, rows["ward"] == "east", rows["ward"] == "=west"])
    odds = run.model()(torch.tensor(x).float()).diff()[:, 0].detach().numpy()
    is_ill = rows["ill"] == "yes"
    return ((odds > 0) == is_ill).mean(), roc_auc_score(is_ill, odds)


def scales_of(folder):
    features = json.loads((folder / "schema.json").read_text())["features"]
    return {each["name"]: {k: each[k] for k in ("shift", "scale")} for each in features[:2]}


def test_the_runs_sites_score_what_they_held_out_and_a_later_one_all_it_has(post, tmp_path):
    federation = clinics(post, tmp_path)
    run = federation.deploy({"seed": 7, "model": {"name": "mlp", "hidden": [4]}})
    add_yew(federation)
    found = evaluate(federation, run)
    for own in run.clients.itertuples():
        assert found.loc[own.client, "rows"]["value"] == own.test_examples
        assert found.loc[own.client, "loss"]["value"] == pytest.approx(own.test_loss)
    pooled = found.loc["run's sites", "accuracy"]
    assert (pooled["rows"], pooled["value"]) == (
        "test",
        pytest.approx(run.summary["test_accuracy"]),
    )
    yew = found.loc["yew"]
    assert (set(yew["rows"]), yew["value"]["rows"]) == ({"all"}, 300)
    assert yew["value"][["accuracy", "auc"]].tolist() == pytest.approx(by_hand(run, table("yew")))

    set_terms(federation, "yew", '[privacy]\nlevel = "sample"\nepsilon = 6.0')
    with pytest.raises(InputError, match="--epsilon: the terms of 'yew'"):
        evaluate(federation, run)
    before = len(releases(federation, "ash"))
    noised = evaluate(federation, run, 5.0).loc["yew", "accuracy"]
    assert 0 < abs(noised["value"] - yew["value"]["accuracy"]) < 6 * noised["noise"] < 0.1
    sigma = releases(federation, "yew")[-1].noise_multiplier
    assert [each.noise_multiplier for each in releases(federation, "yew")] == [0, *[sigma] * 3]
    assert 4.95 <= accounting.epsilon(1, sigma, 3, 1e-5) <= 5
    assert len(releases(federation, "ash")) == before


def test_a_private_run_finds_its_scales_and_scores_within_each_sites_budget(post, tmp_path):
    public = tmp_path / "public.csv"
    table("yew").to_csv(public, index=False)
    settings = STATISTICS | {"data.validation": str(public)}
    federation = clinics(post, tmp_path, settings, scales={})
    run = federation.deploy()
    scales = scales_of(run.path)
    for name, true in SCALES.items():
        assert abs(scales[name]["shift"] - true["shift"]) < true["scale"] / 2
        assert 0.6 < scales[name]["scale"] / true["scale"] < 1.6
    assert scales_of(federation.site("elm") / "runs" / run.summary["deployed"]) == scales
    accuracy, _ = by_hand(run, table("yew"), scales)
    assert run.summary["validation_accuracy"] == pytest.approx(accuracy) and accuracy > 0.7
    scored = run.summary["private_scores"]["scores"]
    held_out = 1500 - run.summary["train_examples"]
    assert abs(scored["count"] - held_out) < 30 and abs(scored["accuracy"] - accuracy) < 0.2
    for site in run.summary["sites"]:
        own = releases(federation, site["name"])
        assert [each.round for each in own] == [0, 0, 0, 1, 2, 2, 2, 2]
        assert (
            7.9 < site["spend"]["epsilon"] == pytest.approx(site["epsilon"])
            and site["epsilon"] <= 8
        )

    with pytest.raises(RunError, match="these statistics would pass its budget"):
        evaluate(federation, run, 3.0)
    add_yew(federation)
    set_terms(federation, "ash", '[privacy]\nlevel = "sample"\nepsilon = 99.0')
    set_terms(federation, "yew", '[privacy]\nlevel = "sample"\nepsilon = 99.0')
    found = evaluate(federation, run, 60.0, only=["ash", "yew"])["value"]
    assert found["yew", "accuracy"] == pytest.approx(accuracy, abs=0.01)
    # Those that it held out by its own secret, and no others.
    assert found["ash", "rows"] == pytest.approx(400 - run.summary["sites"][0]["size"], abs=2)


def test_a_resumed_run_keeps_its_scales(post, tmp_path):
    privacy = {"level": "sample", "noise_multiplier": 2.0, "statistics_epsilon": 5.0}
    federation = clinics(post, tmp_path, {"privacy": privacy, "rounds": 1}, scales={})
    first = scales_of(federation.deploy().path)
    assert scales_of(federation.deploy({"rounds": 2}, resume=True).path) == first
    assert [each.round for each in releases(federation, "ash")] == [0] * 3 + [1] * 4 + [2] * 4


def test_a_number_is_scored_in_its_own_units(post, tmp_path):
    privacy = {"level": "sample", "noise_multiplier": 0.5, "statistics_epsilon": 30.0}
    label = {"name": "age", "type": "number"}
    federation = clinics(post, tmp_path, {"privacy": privacy}, scales={}, label=label)
    run = federation.deploy()
    assert 7 < run.summary["private_scores"]["scores"]["rmse"] < 14  # no column tells the age
    found = evaluate(federation, run, 30.0)["value"]
    assert all(7 < found[site, "rmse"] < 14 for site in (*FIRST, "run's sites"))
    assert len({found[site, "rmse"] for site in FIRST}) == 3


def replayed(federation, name, **changes):
    message = next(m for n, m, _ in federation.sent if n == name and in_round(m))
    message.content = protocol.with_facts(
        message.content, **protocol.facts(message.content) | changes
    )
    return federation.answer(name, message)


def test_no_scale_lets_a_row_decide_whether_a_site_replies(post, tmp_path):
    privacy = {"level": "sample", "noise_multiplier": 1.0, "statistics_epsilon": 5.0}
    federation = clinics(post, tmp_path, {"privacy": privacy}, scales={"age": SCALES["age"]})
    federation.deploy()
    for shift, scale in (0, 1e-36), (0, 5e-324), (-1e308, 1e-300), (1e308, 1e308):
        reply = replayed(federation, "ash", scales={"dose": {"shift": shift, "scale": scale}})
        assert np.isfinite(reply.content["arrays"]["parameters"].numpy()).all()
    for scales in {"dose": {"shift": 0, "scale": 0}}, {"age": SCALES["age"]}:
        assert "scales" in replayed(federation, "ash", scales=scales).error.reason


def test_under_shared_noise_the_masks_hold_every_site_to_the_same_scales(post, tmp_path):
    shared = {"privacy.noise": "shared", "server.secure_aggregation": True, "client.steps": 1}
    federation = clinics(post, tmp_path, STATISTICS | shared, scales={})
    sites = [SiteFolder.open(federation.site(name)) for name in FIRST]
    prints = {site.settings.name: signing.own_fingerprint(site) for site in sites}
    for site in sites:
        signing.approve(site, prints)
    run = federation.deploy()
    assert run.summary["private_scores"]["scores"] and run.summary["failed_clients"] == 0
    spends = pd.json_normalize(run.summary["sites"])
    assert spends["spend.epsilon"].tolist() == pytest.approx(spends["epsilon"].tolist())
    assert (spends["spend.epsilon_if_all_collude"] > spends["epsilon"]).all()
    assert "other terms" in replayed(federation, "ash", scales=SCALES).error.reason


def test_nothing_is_spent_on_scales_that_would_not_show(post, tmp_path):
    federation = clinics(post, tmp_path, STATISTICS, scales={})
    with pytest.raises(InputError, match="the noise would hide the scales of 2 columns"):
        federation.deploy({"privacy.statistics_epsilon": 0.02})
    with pytest.raises(InputError, match="at the client level sites add none"):
        federation.deploy({"privacy.level": "client"}, out="other")
    assert releases(federation, "ash") == []


def test_at_the_local_level_a_whole_site_is_one_unit_even_if_it_holds_nothing_out(post, tmp_path):
    privacy = {"level": "local", "noise_multiplier": 1.0, "statistics_epsilon": 200.0}
    federation = clinics(post, tmp_path, {"privacy": privacy}, tables={"ash": table("ash")[2:3]})
    federation.deploy({"rounds": 1})
    for name in "ash", "oak":
        *_, last = own = releases(federation, name)
        assert [each.level for each in own] == ["local"] * 4
        asked = [r for n, m, r in federation.sent if n == name and "query" in str(m.content)]
        right_and_wrong = protocol.facts(asked[1].content)["noised"]
        assert abs(sum(right_and_wrong)) < 1 + 4 * 2**0.5 * 2 * last.noise_multiplier < 3
