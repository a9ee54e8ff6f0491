"""Sites whose persons have several rows."""

import json

import numpy as np
import pandas as pd
import pytest

from fedsim.deploy import protocol
from fedsim.deploy.folders import SiteFolder
from fedsim.deploy.site.ledger import Release, SiteLedger
from fedsim.deploy.site.totals import describe_spend
from fedsim.errors import InputError
from fedsim.privacy import accounting
from tests.deploy.post import experiment

PERSONS = {"ash": 10, "elm": 20}
SCHEMA = {
    "format": 1,
    "label": {"name": "y", "type": "category", "categories": ["0", "1"]},
    "features": [{"name": "dose", "type": "number"}],
}


@pytest.fixture
def hospitals(tmp_path):
    """The experiment, and each site's file. The server's test set names no persons."""
    random, files = np.random.default_rng(0), {}
    for name, count in PERSONS.items():
        patient = [f"{name}{n}" for n in range(count) for _ in range(1 + n % 4)]
        dose = random.normal(size=len(patient))
        frame = pd.DataFrame({"patient": patient, "dose": dose, "y": (dose > 0).astype(int)})
        frame.to_csv(files.setdefault(name, tmp_path / f"{name}.csv"), index=False)
    frame.drop(columns="patient").to_csv(tmp_path / "test.tsv", sep="\t", index=False)
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    paths = {"source": "*.csv", "test": "test.tsv", "schema": "schema.json"}
    data = {key: str(tmp_path / name) for key, name in paths.items()}
    given = experiment({"data.num_classes": None, "client.batch_size": 20})
    settings = {f"data.{key}": value for key, value in data.items()}
    return given.updated(settings | {"data.person_column": "patient"}), files


def test_without_noise_sites_give_the_simulations_model(hospitals, post, simulate):
    given, files = hospitals
    given = given.updated({"privacy": {"level": "sample", "noise_multiplier": 0.0, "clip": 0.1}})
    deployed, simulated = post(given, data=files, sites=[*files]).deploy(), simulate(given)
    assert deployed.summary["test_loss"] == pytest.approx(simulated.summary["test_loss"], rel=1e-5)


def test_a_site_tells_and_charges_persons_and_never_rows(hospitals, post):
    given, files = hospitals
    privacy = {"level": "sample", "noise_multiplier": 9.0, "epsilon": 3.0}
    federation = post(given.updated({"privacy": privacy}), data=files, sites=[*files])
    run = federation.deploy()
    for name, message, reply in federation.sent:
        if message.metadata.message_type == protocol.JOIN:
            assert protocol.facts(reply.content)["train"] == PERSONS[name]
        for record in reply.content.metric_records.values():
            assert record["num-examples"] == PERSONS[name]
    assert run.summary["epsilon"] == accounting.epsilon(1, 9, 2, 1e-5)
    assert (run.summary["train_examples"], run.summary["privacy"]["persons"]) == (None, 30)
    assert "for a person at one site" in run.summary["privacy"]["guarantee"]["Protects"]
    site = SiteFolder.open(federation.site("ash"))
    assert [each.of_persons for each in SiteLedger(site.ledger).releases] == [True, True]
    assert "a person's rows at this site alone" in describe_spend(site)

    with pytest.raises(
        InputError, match=r"by its own data\.person_column, it protects each person"
    ):
        federation.deploy({"data.person_column": None}, out="by rows")

    SiteLedger(site.ledger).charge(Release("0", 1, "sample", 1.0, 50.0))  # a run by rows
    assert "No epsilon covers it" in describe_spend(site)
    assert federation.deploy({"rounds": 1}, out="mixed").rounds["clients"].tolist() == [1]
