"""`data.person_column`: from files to the clipped sum, and from there to epsilon."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import fedsim
from fedsim.audit import api, audit
from fedsim.cli.init import init
from fedsim.dpsgd.optimizer import PADDING, person_tables
from fedsim.dpsgd.steps import PrivateRound
from fedsim.errors import InputError
from fedsim.extend import Method
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import prepare
from fedsim.privacy import persons
from fedsim.privacy.planning import build_plan
from fedsim.simulation.forecast import forecast

pytestmark = pytest.mark.usefixtures("no_report")

BASE = fedsim.Experiment(
    rounds=1,
    device="cpu",
    data={"person_column": "patient", "test_fraction": 0.0},
    model="linear",
    client={"batch_size": 1000, "optimizer": {"lr": 1.0}},
    privacy={"level": "sample", "noise_multiplier": 0, "clip": 0.5},
)
NOISED = {"privacy.noise_multiplier": 2.0, "client.batch_size": 5, "client.steps": 10}


def visits(ids):
    """Person i has 1 + i % 5 rows, shuffled. The first input is i / 100."""
    patient = torch.tensor([i for i in ids for _ in range(1 + i % 5)])
    patient = patient[torch.randperm(len(patient))]
    x = torch.cat([patient[:, None] / 100, torch.randn(len(patient), 3)], dim=1)
    dataset = TensorDataset(x, (x[:, 1] > 0).long())
    dataset.patient = patient
    return dataset


def whose(rows):
    return {round(float(x[0]) * 100) for x, _ in rows}


def simulate(tmp_path, settings=None, **objects):
    out = tmp_path / f"run-{len([*tmp_path.iterdir()])}"
    return fedsim.simulate(BASE.updated(settings or {}), out=out, verbose=False, **objects)


def table(tmp_path, patient=None, **columns):
    patient = [f"P{row // 3}" for row in range(90)] if patient is None else patient
    rows = np.arange(len(patient))
    frame = pd.DataFrame({"patient": patient, "dose": rows / 7, "label": rows % 2, **columns})
    frame.to_csv(tmp_path / "visits.csv", index=False)
    return {"data.source": str(tmp_path / "visits.csv"), "data.label": "label", "data.clients": 2}


class Branching(nn.Linear):
    """vmap runs it for persons with few rows, and raises only after those have been added."""

    def forward(self, x):
        return super().forward(x if len(x) < 8 or x.sum() > -1e9 else -x)


@pytest.mark.parametrize("kind", [nn.Linear, Branching])
def test_a_step_is_the_mean_of_each_persons_clipped_mean_gradient(kind, tmp_path):
    clients, model, found = [visits(range(7)), visits(range(7, 20))], kind(4, 2), []
    weights = [torch.rand(len(each)) + 0.5 for each in clients]
    simulate(
        tmp_path,
        clients=clients,
        model=lambda: model,
        sample_weights=weights,
        on_round=lambda round: found.append(round.learner.get_grad_tensor()),
    )
    clipped, norms = [], []
    for client, own in zip(clients, weights, strict=True):
        for person in client.patient.unique():
            x, y = (tensor[client.patient == person] for tensor in client.tensors)
            losses = nn.functional.cross_entropy(model(x), y, reduction="none")
            parts = torch.autograd.grad(
                (losses * own[client.patient == person]).mean(), [*model.parameters()]
            )
            gradient = torch.cat([part.flatten() for part in parts])
            norms.append(float(gradient.norm()))
            clipped.append(gradient * min(1, 0.5 / norms[-1]))
    assert min(norms) < 0.5 < max(norms)
    torch.testing.assert_close(found[0], torch.stack(clipped).mean(0), atol=1e-5, rtol=1e-4)


def test_no_persons_rows_decide_anothers_padding():
    tables = person_tables(np.array([9, 4, 9, 2, 9, 4, 7]))
    assert [each.tolist() for each in tables] == [[[3], [6]], [[1, 5]], [[0, 2, 4, PADDING]]]


def test_persons_are_drawn_whole_and_at_the_rate_that_is_charged():
    client = visits(range(50))
    setup = prepare(BASE.updated(NOISED | {"client.steps": 2000}), Objects(clients=[client]))
    plan = setup.privacy.plan(1, 0, np.arange(len(client)), setup.clients.plan.recipe)
    drawn = np.array([np.bincount(client.patient[rows], minlength=50) for rows in plan.batches])
    assert ((drawn == 0) | (drawn == 1 + np.arange(50) % 5)).all()
    assert setup.privacy.rates.tolist() == [0.1] and plan.deviation == 2 * 0.5
    assert np.abs((drawn > 0).mean(axis=0) - 0.1).max() < 0.03
    assert (drawn > 0).sum(axis=1).var() == pytest.approx(50 * 0.1 * 0.9, rel=0.1)


def test_methods_and_the_mean_go_by_persons(tmp_path):
    seen = {}

    class Nosy(Method):
        def fit(self, client):
            seen[client.id] = client.examples
            return super().fit(client)

    clients = [visits(range(7)), visits(range(7, 20))]
    run = simulate(tmp_path, {"client.batch_size": 4}, clients=clients, method=Nosy())
    assert seen == {0: 7, 1: 13} and run.rounds["examples"].tolist() == [20]
    header, round = map(json.loads, (tmp_path / "run-0/ledger.jsonl").read_text().splitlines())
    assert (header["unit"], header["sample_rates"]) == ("person", [4 / 7, 4 / 13])
    assert round["steps"] == [2, 3]


# dp-accounting 0.7, PLD, for ten steps at sigma 2: at a rate of 0.2, and composed with ten at 0.1.
@pytest.mark.parametrize(
    ("second", "tight", "says"),
    [
        (range(50, 75), 1.6177, "No identifier is at two"),
        (range(49, 74), 1.7631, "up to 2 clients"),
    ],
)
def test_someone_at_two_clients_spends_both_accounts(second, tight, says, tmp_path, caplog):
    run = simulate(tmp_path, NOISED, clients=[visits(range(50)), visits(second)])
    privacy = run.summary["privacy"]
    assert tight <= run.summary["epsilon"] <= 1.02 * tight
    assert run.rounds["epsilon"].tolist() == pytest.approx([run.summary["epsilon"]])
    assert (privacy["unit"], privacy["persons"]) == ("person", 75)
    assert "One person" in (protects := privacy["guarantee"]["Protects"]) and says in protects
    assert ("those accounts add up" in caplog.text) == (49 in second)


def test_who_is_where_sets_neither_the_noise_nor_the_steps(monkeypatch):
    budget = BASE.updated({"privacy.noise_multiplier": None, "privacy.epsilon": 1.0, "rounds": 3})
    apart, shared = (
        prepare(budget, Objects(clients=[visits(range(9)), visits(second)])).privacy
        for second in (range(9, 20), range(8, 19))
    )
    assert (apart.noise_multipliers == shared.noise_multipliers).all()
    assert apart.allowed_steps.tolist() == shared.allowed_steps.tolist() == [3, 3]
    tight = shared.accounts.largest([3, 3])
    monkeypatch.setattr(persons, "_MOST_COMPOSED", 0)
    assert apart.accounts.largest([3, 3]) <= 1 < 1.4 < tight < shared.accounts.largest([3, 3])


@pytest.mark.parametrize("privacy", [None, {"level": "sample", "epsilon": 1.0}])
@pytest.mark.parametrize("partition", ["iid", "dirichlet", "shards", "quantity"])
def test_a_persons_rows_are_all_at_one_client_and_in_one_split(partition, privacy):
    keys = {"data.clients": 3, "data.test_fraction": 0.3, "data.validation_fraction": 0.2}
    experiment = BASE.updated(keys | {"data.partition": partition, "privacy": privacy})
    data = fedsim.load_data(experiment, clients=[visits(range(200))], verbose=False)
    parts = [
        whose(own) for split in (data.train, data.test, data.validation) for own in split.clients
    ]
    assert sum(map(len, parts)) == len(set().union(*parts)) == 200
    assert 40 < len(whose(data.test)) < 80


def test_every_way_to_name_persons_holds_out_the_same_rows():
    whole = visits(range(40))
    items = [
        {"x": x, "labels": y, "patient": str(int(person))}
        for (x, y), person in zip(whole, whole.patient, strict=True)
    ]
    halves = ConcatDataset([Subset(whole, range(50)), Subset(whole, range(50, len(whole)))])
    experiment = BASE.updated({"data.test_fraction": 0.3})
    tests = [
        fedsim.load_data(experiment, clients=[each], verbose=False).test
        for each in (whole, halves, items, Subset(items, range(len(items))))
    ]
    assert all(x.keys() == {"x"} for test in tests[2:] for x, _ in test)
    found = [*map(whose, tests[:2]), *(whose((x["x"], y) for x, y in t) for t in tests[2:])]
    assert found[0] and found == [found[0]] * 4


def test_a_test_set_with_the_same_persons_is_not_public(caplog):
    def public(test):
        return prepare(BASE, Objects(clients=[visits(range(9))], test=test)).federation.public

    assert public(visits(range(9, 12))) == public(TensorDataset(*visits([1]).tensors)) == {"test"}
    assert "persons who also train" not in caplog.text
    assert not public(visits(range(8, 12))) and "persons who also train" in caplog.text


def test_a_tables_identifiers_are_matched_and_are_no_input(tmp_path, caplog):
    settings = table(tmp_path, ["P1", " p1", "7", "007", "7.0", "", "NA", "8", "9", "9"])
    run = simulate(tmp_path, settings)
    assert (run.summary["privacy"]["persons"], run.summary["train_examples"]) == (4, 8)
    assert run.summary["input_shape"] == [1]
    assert "Rows with no person, left out: 2" in caplog.text
    assert "taken as one person" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"privacy.microbatch_size": 2}, "each person is a microbatch"),
        ({"engine": "batched"}, "persons differ in their rows"),
        ({"data.min_examples": 2}, "it moves single rows"),
        ({"data.partition": "own.py:partitioner"}, "deals out single rows"),
        ({"data.clients": 31}, "only 30 persons"),
        ({"data.person_column": "label"}, "is the label"),
        ({"data.person_column": "patent"}, "Did you mean 'patient'"),
        ({"data.source": "digits", "data.label": None}, "only tables and torch data sets"),
    ],
)
def test_what_would_split_a_person_is_refused(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare(BASE.updated(table(tmp_path) | settings), Objects())


def test_noise_that_sites_share_is_refused():
    clients = prepare(BASE, Objects(clients=[visits(range(9))] * 3)).clients
    train, recipe = clients.federation.train, clients.plan.recipe
    shared = BASE.model_copy(
        update={"privacy": BASE.privacy.model_copy(update={"noise": "shared"})}
    )
    with pytest.raises(InputError, match="several clips"):
        build_plan(shared, train.units, recipe, 3, train=train)


@pytest.mark.parametrize(
    ("patient", "message"),
    [
        (None, "Client 0 has no 'patient'"),
        ([1, 2], "has 2 values for 3 rows"),
        ([1, None, 2], "row 1 has None"),
        (torch.ones(3), "row 0 has 1.0"),
    ],
)
def test_a_data_set_must_name_every_rows_person(patient, message):
    client = visits([2])
    client.patient = patient
    with pytest.raises(InputError, match=message):
        prepare(BASE, Objects(clients=[client]))


def test_identifiers_that_a_float_would_round_are_refused(tmp_path):
    settings = table(tmp_path, [*range(2000), 2**60, 2**60 + 1])
    with pytest.raises(InputError, match="too long for a float"):
        prepare(BASE.updated(settings), Objects())


def test_nor_may_a_float_merge_two_that_differ_in_a_last_zero(tmp_path):
    with pytest.raises(InputError, match="has a fraction"):
        prepare(BASE.updated(table(tmp_path, [*range(2000), "1.1", "1.10"])), Objects())


def test_a_run_resumes_only_with_the_same_persons(tmp_path):
    client = visits(range(20))

    def run(out, rounds, **more):
        experiment = BASE.updated({"privacy.noise_multiplier": 2.0, "rounds": rounds})
        return fedsim.simulate(
            experiment, clients=[client], out=tmp_path / out, verbose=False, **more
        )

    whole, _, resumed = run("whole", 2), run("parts", 1), run("parts", 2, resume=True)
    assert whole.summary["epsilon"] == resumed.summary["epsilon"]
    assert whole.rounds["train_loss"].tolist() == resumed.rounds["train_loss"].tolist()
    client.patient = client.patient.roll(1)
    with pytest.raises(InputError, match="the data has changed"):
        run("parts", 3, resume=True)


@pytest.mark.parametrize("repeats", [1, 3])
def test_init_points_out_a_repeating_person(repeats, tmp_path, capsys):
    source = table(tmp_path, [f"P{row // repeats}" for row in range(90)])["data.source"]
    init(source, out=(file := tmp_path / "visits.toml"))
    assert ("may name persons" in capsys.readouterr().out) == (repeats > 1)
    file.write_text(file.read_text().replace("# person_column", "person_column"))
    assert fedsim.Experiment.load(file).data.person_column == ("patient" if repeats > 1 else None)


@pytest.mark.parametrize("has_traits", [False, True])
def test_init_finds_a_person_by_their_traits_whatever_the_name(has_traits, tmp_path, capsys):
    person = np.arange(900) // 3
    of = person if has_traits else np.random.default_rng(0).permutation(person)
    columns = {"home": person // 2, "zper": person, "sex": of % 2, "born": of % 40, "y": of % 3}
    pd.DataFrame(columns).to_csv(tmp_path / "visits.csv", index=False)
    init(str(tmp_path / "visits.csv"), out=tmp_path / "visits.toml")
    said = " ".join(capsys.readouterr().out.split())
    assert ("'zper' repeat, and may name persons" in said) == ("persons" in said) == has_traits


@pytest.mark.parametrize("site", [["a", "b"] * 45, ["a"] * 45 + ["b"] * 45])
def test_the_client_level_warns_of_a_person_at_two_clients(site, tmp_path, caplog):
    settings = table(tmp_path, site=site) | {"data.client_column": "site"}
    forecast(BASE.updated(settings | {"privacy.level": "client"}))
    assert ("does not hold for them" in caplog.text) == (site[0] != site[1])


def test_the_forecast_is_the_runs_own_composed_epsilon(tmp_path):
    settings = table(tmp_path, site=["a", "b"] * 45) | {"data.client_column": "site"}
    settings["privacy.noise_multiplier"] = 2.0
    foreseen, run = forecast(BASE.updated(settings)), simulate(tmp_path, settings)
    assert foreseen["guarantee"] == run.summary["privacy"]["guarantee"]
    assert "up to 2 clients" in foreseen["guarantee"]["Protects"]


def test_a_comparison_says_when_its_arms_protect_different_units(tmp_path):
    rows = {"data.person_column": None}
    clients = {"privacy.level": "client", "server.clients_per_round": 1}
    arms = {
        "persons": {},
        "rows": rows,
        "shared": rows | {"privacy.noise": "shared", "server.secure_aggregation": True},
        "poisson": clients,
        "correlated": clients | {"privacy.noise": "correlated"},
    }
    settings = table(tmp_path, site=list("abc") * 30) | {"data.client_column": "site"}
    settings |= {"data.clients": None, "data.test_fraction": 0.3, "client.steps": 1}
    experiment = BASE.updated(settings | {"privacy": {"level": "sample", "epsilon": 1.0}})
    out = tmp_path / "comparison"
    said = str(fedsim.compare(experiment.updated({"arms": arms}), seeds=1, out=out, verbose=False))
    lines = (line.split(" & ") for line in (out / "comparison.tex").read_text().splitlines())
    assert {cells[0]: cells[2] for cells in lines if cells[0] in arms} == {
        "persons": "a person",
        "rows": "a row",
        "shared": "a row, in the sum",
        "poisson": "a client",
        "correlated": "a client, zeroed",
    }
    for note in "differ in data.person_column", "sites that collude", "privacy.epsilon: persons.":
        assert note in " ".join(said.split())


@pytest.mark.parametrize("clips_rows", [False, True])
def test_the_audit_catches_rows_that_are_clipped_one_by_one(clips_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "canary_count", lambda *_: 2048)
    if clips_rows:
        monkeypatch.setattr(persons, "replace", _without_persons)
    settings = table(tmp_path, [row // 2 for row in range(2048)]) | {"client.batch_size": 2000}
    settings |= {"privacy.noise_multiplier": None, "privacy.epsilon": 1.0}
    result = audit(BASE.updated(settings | {"data.test_fraction": 0.1}))
    assert (result.unit, result.other_rows_changed, result.is_refuted) == ("person", 0, clips_rows)


def _without_persons(plan, batches, persons):
    return PrivateRound(batches, plan.clipping, plan.slots, plan.source, plan.deviation)
