"""Four clinics' tables, their schema, and ways to ask them what the two commands ask."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.deploy import members
from fedsim.deploy.folders import ServerFolder
from fedsim.deploy.server import cohort, site_scores
from fedsim.deploy.site.ledger import SiteLedger
from fedsim.rounds.messages import standalone_flower

SIZES = {"ash": 400, "elm": 500, "oak": 600, "yew": 300}
FIRST = ("ash", "elm", "oak")  # yew may join later
SCALES = {"age": {"shift": 60.0, "scale": 10.0}, "dose": {"shift": 900.0, "scale": 200.0}}


@pytest.fixture(autouse=True)
def seeded_secrets(monkeypatch):
    """The keys of the secure noise and of the hold-out, so that every trial is the same."""
    keys = random.Random(1).randbytes
    monkeypatch.setattr("fedsim.dpsgd.noise.os", SimpleNamespace(urandom=keys))
    secrets = SimpleNamespace(token_hex=lambda count: keys(count).hex())
    monkeypatch.setattr("fedsim.deploy.site.run_rules.secrets", secrets)


def table(name):
    size, rng = SIZES[name], np.random.default_rng(SIZES[name])
    age, dose = rng.normal(60, 10, size).round(1), rng.normal(900, 200, size).round()
    is_ill = (age - 60) / 10 + (dose - 900) / 200 + rng.normal(0, 0.7, size) > 0
    columns = {
        "age": age,
        "dose": np.where(rng.random(size) < 0.2, np.nan, dose),
        "ward": rng.choice(["east", "=west", ""], size, p=[0.6, 0.3, 0.1]),
        "ill": np.where(is_ill, "yes", "no"),
    }
    return pd.DataFrame(columns)


def clinics(post, folder, settings=None, scales=SCALES, tables=None, label=None):
    features = [{"name": n, "type": "number", **scales.get(n, {})} for n in ("age", "dose")]
    features.append({"name": "ward", "type": "category", "categories": ["east", "=west"]})
    label = label or {"name": "ill", "type": "category", "categories": ["no", "yes"]}
    features = [feature for feature in features if feature["name"] != label["name"]]
    schema = folder / "schema.json"
    schema.write_text(json.dumps({"format": 1, "label": label, "features": features}))
    files = {name: folder / f"{name}.csv" for name in SIZES}
    for name, file in files.items():
        (tables or {}).get(name, table(name)).to_csv(file, index=False)
    usual = {"rounds": 2, "device": "cpu", "data.schema": str(schema), "model.name": "linear"}
    usual |= {"client.batch_size": 64, "client.optimizer": {"name": "sgd", "lr": 0.5}}
    experiment = fedsim.Experiment().updated(usual).updated(settings or {})
    return post(experiment, data=files, sites=FIRST)


def add_yew(federation):
    server = ServerFolder.open(federation.home / "server")
    members.add_site(server, "yew", federation.site("yew"), None)
    federation.connect([*FIRST, "yew"])


def describe(federation, epsilon=None, only=()):
    federation.send(cohort.experiment_for(federation.experiment))
    with standalone_flower():
        cohort.describe(federation.app, federation, federation.home / "out.csv", epsilon, only)
    return _read(federation, ["site", "column", "figure", "category"])


def evaluate(federation, run, epsilon=None, only=()):
    federation.send(site_scores.experiment_for(run.path, federation.experiment))
    out = federation.home / "out.csv"
    with standalone_flower():
        site_scores.evaluate(federation.app, federation, out, epsilon, only, run.path)
    return _read(federation, ["site", "metric"])


def _read(federation, keys):
    found = pd.read_csv(federation.home / "out.csv", dtype={"note": str})
    return found.fillna(dict.fromkeys([*keys, "note"], "")).set_index(keys).sort_index()


def releases(federation, name):
    return SiteLedger(federation.site(name) / "ledger.jsonl").releases


def set_terms(federation, name, terms):
    file = federation.site(name) / "site.toml"
    file.write_text(file.read_text().partition("[privacy]")[0] + terms)
