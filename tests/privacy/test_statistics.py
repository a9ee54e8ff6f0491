"""Private scales and scores: their sensitivity, their noise, their price and their values."""

import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pydantic import TypeAdapter
from sklearn import metrics
from torch import nn
from typer.testing import CliRunner

import fedsim
from fedsim.cli import app
from fedsim.comparison.arms import design
from fedsim.data.examples import Resident
from fedsim.data.federation import ClientData, Target
from fedsim.data.tables.scales import open_names
from fedsim.data.tables.schema import Schema
from fedsim.deploy.deployable import deployable
from fedsim.dpsgd.noise import SecureNoise
from fedsim.errors import InputError
from fedsim.evaluation.objective import Objective, criterion_for
from fedsim.privacy.statistics import moments, scores
from fedsim.privacy.statistics.queries import Histograms, Moments, Noised, Query, answer, exact_sum
from fedsim.privacy.statistics.sites import SimulatedSites
from fedsim.results.prediction import predictions
from fedsim.results.report.privacy import private_scores_section
from fedsim.simulation.forecast import forecast

pytestmark = pytest.mark.usefixtures("no_report")

LABELS = {
    "binary": {"name": "binary", "type": "category", "categories": ["0", "1"]},
    "three": {"name": "three", "type": "category", "categories": ["0", "1", "2"]},
    "amount": {"name": "amount", "type": "number"},
}
FEATURES = [
    {"name": "age", "type": "number"},
    {"name": "income", "type": "number", "flag_missing": True},
    {"name": "dose", "type": "number", "shift": 0, "scale": 2},
]


def rows(count=600, seed=0):
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(count, 3))
    signal, persons = z[:, 0] + z[:, 2] + rng.normal(size=count) / 2, np.arange(count) // 3
    return pd.DataFrame(
        {
            "site": [f"s{person % 3}" for person in persons],
            "person": [f"p{person}" for person in persons],
            "age": 50 + 10 * z[:, 0],
            "income": np.where(rng.random(count) < 0.1, np.nan, 3e4 + 8e3 * z[:, 1]),
            "dose": 2 * z[:, 2],
            "binary": (signal > 0).astype(int),
            "three": np.digitize(signal, [-0.7, 0.7]),
            "amount": 900 + 100 * signal,
        }
    ).round(4)


@pytest.fixture
def experiment(tmp_path):
    numbers = itertools.count()

    def make(table, label="binary", settings=None, **privacy):
        (folder := tmp_path / f"data-{next(numbers)}").mkdir()
        table.to_csv(folder / "rows.csv", index=False)
        schema = {"format": 1, "label": LABELS[label], "features": FEATURES}
        (folder / "schema.json").write_text(json.dumps(schema))
        files = {"source": str(folder / "rows.csv"), "schema": str(folder / "schema.json")}
        return fedsim.Experiment(
            rounds=2,
            device="cpu",
            engine="loop",
            data=files | {"client_column": "site"},
            model="linear",
            client={"batch_size": 1000, "optimizer": {"lr": 1.0}},
            privacy={"level": "sample", "statistics_epsilon": 4.0} | privacy,
        ).updated(settings or {})

    return make


@pytest.fixture
def simulate(tmp_path):
    numbers = itertools.count()

    def run(experiment, **options):
        options = {"out": tmp_path / f"run-{next(numbers)}", "verbose": False} | options
        return fedsim.simulate(experiment, **options)

    return run


@pytest.fixture
def asked(monkeypatch):
    """Each query of the runs, with the sites that it went to and their answer."""
    seen, ask = [], SimulatedSites.ask

    def recording(sites, query, *rest):
        seen.append((sites, query, found := ask(sites, query, *rest)))
        return found

    monkeypatch.setattr(SimulatedSites, "ask", recording)
    return seen


def schema_of(run):
    return json.loads((run.path / "schema.json").read_text())


def ledger_of(run):
    return [json.loads(line) for line in (run.path / "ledger.jsonl").read_text().splitlines()]


# Sensitivity

UNITS = {
    "example": ({}, 1),
    "person": ({"data.person_column": "person"}, 1),
    "client": ({"privacy.level": "client"}, 1),
    "local": ({"privacy.level": "local"}, 2),
}


@pytest.mark.parametrize(
    ("unit", "label"),
    [
        *itertools.product(["example", "person"], LABELS),
        ("client", "three"),
        ("client", "amount"),
        ("local", "binary"),
    ],
)
def test_a_neighbouring_file_moves_no_answer_past_its_sensitivity(
    experiment, simulate, asked, monkeypatch, unit, label
):
    """The neighbour gets the same queries and model, as it would after the same releases."""
    (settings, most), table, ask = UNITS[unit], rows(90), SimulatedSites.ask
    table.loc[0, ["age", "income", "amount"]] = 1e12, -1e12, 1e12
    settings = settings | {"rounds": 1, "data.test_fraction": 0.5}
    start = simulate(experiment(table, label, settings, noise_multiplier=0)).state_dict()
    first, moved = asked.copy(), np.zeros(6)
    assert len(first) == 6

    def replaying(sites, query, multiplier, step):
        _, same, before = first[step]
        assert query == same
        distance = np.linalg.norm(ask(sites, query, multiplier, step).vector - before.vector)
        moved[step] = max(moved[step], distance / query.sensitivity)
        return before

    class SameModel:
        def on_fit_end(self, context):
            context.model.load_state_dict(start)

    monkeypatch.setattr(SimulatedSites, "ask", replaying)
    if unit == "local":
        other = rows(90, seed=1).query("site == 's0'")[:7].assign(age=-1e9, binary=0, amount=0.0)
        neighbours = [pd.concat([other, table.query("site != 's0'")])]
    else:
        column = {"example": table.index, "person": table["person"], "client": table["site"]}[unit]
        neighbours = [table[column != each] for each in column.unique()[[0, 1, -2, -1]]]
    for neighbour in neighbours:
        simulate(
            experiment(neighbour, label, settings, noise_multiplier=0), callbacks=[SameModel()]
        )
    assert (moved <= most + 1e-9).all()
    assert (moved > 0.1).all(), "both a unit that trains and one that is held out were tried"


@pytest.mark.parametrize(
    "query",
    [
        Histograms(columns=[0, 0, 1], edges=[[], [0, 0, 1e308], [-1, 1]]),
        Moments(columns=[0, 1, 1], centres=[-1e308, 0, 5], radii=[1e-320, 1, 1e308]),
    ],
)
def test_no_query_and_no_cell_takes_a_unit_past_the_sensitivity(query):
    query = TypeAdapter(Query).validate_json(query.model_dump_json())
    odd = [0, -1, 1e308, -1e308, np.inf, -np.inf, np.nan, 5e-324]
    table = np.array(list(itertools.product(odd, odd)))
    norms = [np.linalg.norm(exact_sum(query, row[None])) for row in table]
    assert max(norms) == pytest.approx(query.sensitivity) and not np.isnan(norms).any()
    one_person = exact_sum(query, table, np.zeros(len(table), int))
    assert np.linalg.norm(one_person) <= query.sensitivity


class Fussy(nn.Linear):
    """It looks across its batch, and raises for a large input."""

    def forward(self, x):
        if x.max() > 100:
            raise ValueError("too large")
        return super().forward(x + x.mean(dim=0))


@pytest.mark.parametrize("units", [None, np.array([0, 1, 0, 2, 1, 2])])
def test_a_held_out_row_changes_no_other_units_values(units):
    x, y, target = torch.randn(6, 2), torch.tensor([0, 1] * 3), Target.numbered(2)
    model, objective = Fussy(2, 2), Objective(target, criterion_for(target, None))

    def values(first):
        data = ClientData(Resident(torch.cat([x[:1] + first, x[1:]]), y), np.arange(6), None)
        return scores.measure(model, objective, data, data.rows, units)

    is_own = np.arange(6) == 0 if units is None else units == 0
    assert np.isnan(values(1000)[is_own]).all() and np.isfinite(values(0)).all()
    for first in 5, 1000:
        np.testing.assert_array_equal(values(first)[~is_own], values(0)[~is_own])


# Noise


@pytest.mark.parametrize(
    ("level", "times"), [("sample", 3**0.5), ("local", 2 * 3**0.5), ("client", 1)]
)
def test_the_noise_is_that_of_the_sensitivity_at_each_site(level, times):
    """Two columns, a multiplier of 5, and three sites, of which one has no rows."""
    query = Histograms(columns=[0, 1], edges=[list(range(5000))] * 2)
    sites = SimulatedSites(
        np.ones((2, 2)),
        np.array([0, 1, 1, 2]),
        None,
        level,
        lambda *_: SecureNoise(bytes([_[1]] * 32)),
    )
    found = sites.ask(query, 5.0, 0)
    assert found.deviation == pytest.approx(5 * 2**0.5 * times)
    assert found.vector.std() == pytest.approx(found.deviation, rel=0.03)


def test_a_sites_answer_counts_persons():
    query, values = (
        Histograms(columns=[0], edges=[[0]]),
        np.array([[-1.0], [1], [1], [np.nan], [1]]),
    )
    found = answer(query, values, np.array([7, 7, 7, 7, 3]), "sample", 0, SecureNoise())
    assert found.vector.tolist() == [0.25, 1.5]


def test_every_query_has_the_ledgers_noise_and_its_own_draw(experiment, simulate, asked):
    header, *_ = ledger_of(simulate(experiment(rows(), epsilon=8.0)))
    sigma, firsts = header["statistics"]["noise_multiplier"], set()
    for sites, query, found in asked:
        assert found.deviation == pytest.approx(sigma * query.sensitivity * 3**0.5)
        firsts.add(round((found.vector - exact_sum(query, sites.values))[0] / found.deviation, 6))
    assert len(firsts) == len(asked) == 6


def test_secure_noise_differs_from_run_to_run_and_seeded_noise_does_not(experiment, simulate):
    for secure in False, True:
        same = experiment(rows(), epsilon=8.0, secure=secure)
        one, other = simulate(same), simulate(same)
        assert (schema_of(one) != schema_of(other)) == secure
        assert (one.summary["private_scores"] != other.summary["private_scores"]) == secure


# The price

SHARED = {"privacy.noise": "shared", "server.secure_aggregation": True, "client.steps": 1}
# From dp-accounting 0.7's PLD accountant, at delta 1e-5, for what each ledger holds. Its RDP
# accountant for shared noise, whose own bound is a Rényi one.
PRICES = {
    "sample": ({"client.batch_size": 40}, 4.1761),
    "person at one site": ({"client.batch_size": 10, "data.person_column": "person"}, 4.1329),
    "local": ({"privacy.level": "local"}, 4.5609),
    "client": ({"privacy.level": "client", "server.clients_per_round": 1}, 4.0643),
    "correlated": ({"privacy.level": "client", "privacy.noise": "correlated"}, 4.5609),
    "shared": (SHARED | {"client.batch_size": 40}, 4.3700),
}


@pytest.mark.parametrize("name", PRICES)
def test_epsilon_is_dp_accountings_for_training_and_statistics_together(experiment, simulate, name):
    settings, theirs = PRICES[name]
    run = simulate(priced(experiment, settings, noise_multiplier=3.0))
    assert theirs <= run.summary["epsilon"] <= 1.02 * theirs
    assert run.clients["epsilon"].max() == run.summary["epsilon"] > run.rounds["epsilon"].max()


def priced(experiment, settings, **privacy):
    """Three clients are too few for scales, so at their levels only scores are released."""
    made = experiment(rows(), settings=settings, **privacy)
    if made.privacy.level != "sample":
        schema = {"format": 1, "label": LABELS["binary"], "features": FEATURES[2:]}
        Path(made.data.schema).write_text(json.dumps(schema))
    return made


@pytest.mark.parametrize("name", PRICES)
def test_calibration_leaves_room_and_the_forecast_is_what_is_spent(experiment, simulate, name):
    made = priced(experiment, PRICES[name][0], epsilon=6.0)
    run, planned = simulate(made), forecast(made)
    assert run.summary["status"] == "finished" and 5.9 < run.summary["epsilon"] <= 6
    assert planned["guarantee"] == run.summary["privacy"]["guarantee"]
    assert "noised scores on clients' test rows" in planned["guarantee"]["Statistics"]


def test_a_held_out_person_at_two_sites_pays_for_both(experiment, simulate):
    table, settings = rows(), {"data.person_column": "person"}
    table.loc[[0, 3], "person"] = "val"  # who is held out, at the default seed
    run = simulate(experiment(table, settings=settings, noise_multiplier=3.0))
    theirs = 6.8567  # likewise, for both sites' steps
    assert theirs <= run.summary["epsilon"] <= 1.02 * theirs


def test_the_ledger_has_the_scales_before_any_file_does(
    experiment, simulate, monkeypatch, tmp_path
):
    def stop(folder, federation):
        assert not (folder / "schema.json").exists()
        raise KeyboardInterrupt

    monkeypatch.setattr("fedsim.results.outputs.write_data_files", stop)
    with pytest.raises(KeyboardInterrupt):
        simulate(experiment(rows(), epsilon=8.0), out=tmp_path / "run")
    (header,) = map(json.loads, (tmp_path / "run/ledger.jsonl").read_text().splitlines())
    assert (header["format"], header["statistics"]["steps"]) == (2, 3)


def test_a_secure_run_resumes_with_its_scales_and_pays_for_each_model_once(
    experiment, simulate, asked, tmp_path
):
    made, out = experiment(rows(), epsilon=8.0, secure=True), tmp_path / "run"

    def stop(round):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate(made, out=out, on_round=stop)
    stopped = fedsim.load_run(out)
    scales = schema_of(stopped)
    assert len(asked) == 3 and "private_scores" not in stopped.summary
    assert "scores" not in stopped.summary["privacy"]["guarantee"]["Statistics"]

    ended = simulate(made, out=out, resume=True)
    ledger = ledger_of(ended)
    assert ledger[-1] == {"round": 2, "statistics_steps": 3}
    for again in made, made.updated({"rounds": 3}):  # which the budget does not allow
        run = simulate(again, out=out, resume=True)
        assert (len(asked), schema_of(run), ledger_of(run)) == (6, scales, ledger)
        for key in "private_scores", "epsilon":
            assert run.summary[key] == ended.summary[key]

    longer = simulate(made.updated({"rounds": 3, "privacy.epsilon": 12.0}), out=out, resume=True)
    assert (len(asked), schema_of(longer)) == (9, scales)
    assert ledger_of(longer)[-1] == {"round": 3, "statistics_steps": 3}
    assert ended.summary["epsilon"] < longer.summary["epsilon"] <= 12


def test_closing_the_open_scales_does_not_drop_their_charge(experiment, simulate):
    given = experiment(rows(), secure=True, noise_multiplier=3.0)
    run, schema = simulate(given), Path(given.data.schema)
    closed = [{"shift": 0, "scale": 1} | each for each in FEATURES]
    schema.write_text(json.dumps(json.loads(schema.read_text()) | {"features": closed}))
    with pytest.raises(InputError, match="leaves other scales open"):
        fedsim.simulate(given, out=run.path, resume=True, verbose=False)
    assert "read" not in json.loads((simulate(given).path / "schema.json").read_text())


def test_a_lost_line_does_not_make_new_scores_free(experiment, simulate):
    run = simulate(given := experiment(rows(), secure=True, noise_multiplier=3.0))
    ledger = run.path / "ledger.jsonl"
    ledger.write_text("".join(ledger.read_text().splitlines(keepends=True)[:-1]))
    with pytest.raises(InputError, match="lacks scores"):
        fedsim.simulate(given, out=run.path, resume=True, verbose=False)


def test_no_cell_is_too_large_for_a_noised_scale(experiment, simulate):
    table = rows().assign(age=lambda each: each["age"] / 100)
    table.loc[3, "age"] = -3.4e38  # which marks a gap in some programs
    assert simulate(experiment(table, noise_multiplier=3.0)).summary["status"] == "finished"


def test_scores_that_were_paid_for_and_lost_are_not_released_past_the_budget(
    experiment, simulate, asked, caplog
):
    run = simulate(made := experiment(rows(), epsilon=8.0, secure=True))
    (run.path / "checkpoint/scores.safetensors").unlink()
    again = simulate(made, out=run.path, resume=True)
    assert len(asked) == 6 and "private_scores" not in again.summary
    assert again.summary["epsilon"] == run.summary["epsilon"] and "no room" in caplog.text


# The values


def test_without_noise_the_scales_are_numpys(experiment, simulate):
    table = rows()
    made = experiment(table, "amount", {"data.test_fraction": 0}, noise_multiplier=0)
    run = simulate(made)
    age, income, dose = schema_of(run)["features"]
    for column in age, income, schema_of(run)["label"]:
        own = table[column["name"]]
        assert (column["shift"], column["scale"]) == pytest.approx((own.mean(), own.std(ddof=0)))
    assert dose["scale"] == 2, "a given scale stays"
    counts = table[["age", "income", "amount"]].count().to_dict()
    assert schema_of(run)["read"] == {"noised_counts": counts}
    exact = made.updated({"data.learn_scales": True, "privacy": None})
    assert schema_of(simulate(exact))["features"] == schema_of(run)["features"]


@pytest.mark.parametrize(
    ("mean", "deviation"), [(0, 1), (-3e-6, 1e-6), (19_700, 400), (5e11, 2e11), (1, 30)]
)
def test_scales_are_found_at_any_magnitude_with_no_bounds(mean, deviation):
    rng = np.random.default_rng(0)
    values = np.column_stack([rng.normal(mean, deviation, 20_000), np.zeros(20_000)])

    def ask(query):
        return Noised(rng.normal(exact_sum(query, values), 40), 40)

    found, zeros = moments.estimate_moments(ask, [0, 1])
    assert abs(found.mean - mean) < 0.1 * deviation and zeros is None
    assert (found.count, found.deviation) == pytest.approx((20_000, deviation), rel=0.15)


@pytest.mark.parametrize("label", LABELS)
def test_without_noise_the_scores_are_scikit_learns(experiment, simulate, tmp_path, label):
    (test := rows(seed=1)).to_csv(tmp_path / "test.csv", index=False)
    settings = {"data.test": str(tmp_path / "test.csv"), "client.optimizer.lr": 0.5, "rounds": 4}
    run = simulate(experiment(rows(), label, settings, noise_multiplier=0))
    released, y = run.summary["private_scores"], test[label].to_numpy()
    header, *lines = itertools.chain(*predictions(run, tmp_path / "test.csv", None, False))
    found, table = released["scores"], pd.DataFrame(lines, columns=header).astype(float)
    assert found["count"] == 600 and not any(released["errors"].values())
    if label == "amount":
        guess = table["prediction"]
        assert found["rmse"] == pytest.approx(metrics.mean_squared_error(y, guess) ** 0.5, 1e-4)
        assert found["mae"] == pytest.approx(metrics.mean_absolute_error(y, guess), 1e-4)
        assert found["r2"] == pytest.approx(metrics.r2_score(y, guess), 1e-4)
        return
    chances = table.filter(like="probability/").to_numpy()
    chances = chances / chances.sum(axis=1, keepdims=True)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(y, chances.argmax(1)))
    assert found["loss"] == pytest.approx(metrics.log_loss(y, chances), 1e-4)
    ranked = chances[:, 1] if label == "binary" else chances
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(y, ranked, multi_class="ovr"), 1e-3)
    said, is_so = (
        (ranked, y == 1) if label == "binary" else (chances.max(1), chances.argmax(1) == y)
    )
    groups = np.digitize(said, np.sin(np.arange(1, 10) * np.pi / 20) ** 2)
    curve = pd.DataFrame({"predicted": said, "observed": is_so}).groupby(groups).mean()
    np.testing.assert_allclose(
        pd.DataFrame(released["calibration"])[curve.columns], curve, atol=3e-3
    )
    gaps = np.abs(np.bincount(groups, is_so - said)).sum() / 600
    assert found["calibration_error"] == pytest.approx(gaps, abs=1e-3)


def test_the_stated_errors_are_the_spread_over_draws_of_the_noise(monkeypatch):
    rng = np.random.default_rng(0)
    said = rng.random(3000)
    y = rng.random(3000) < said
    values = np.column_stack(
        [-np.log(np.where(y, said, 1 - said)), (said > 0.5) == y, said + 2 * y]
    )

    def ask(query):
        return Noised(rng.normal(exact_sum(query, values), 15), 15)

    stated = scores.estimate_scores(ask, Target.numbered(2), 10)["errors"]
    monkeypatch.setattr(moments, "_REDRAWS", 2)
    draws = pd.DataFrame(
        scores.estimate_scores(ask, Target.numbered(2), 10)["scores"] for _ in range(150)
    )
    for name in "count", "loss", "accuracy", "auc":
        assert stated[name] == pytest.approx(draws[name].std(), rel=0.3)


def test_there_is_no_auc_if_the_noise_could_hide_a_class():
    y, chances = np.repeat([0, 1, 2], [500, 500, 5]), np.full((1005, 3), 1 / 3)
    values = np.column_stack([y * 0, y == 0, y * 0, chances + 2 * np.eye(3)[y]])
    for noise in 0, 10:
        found = scores.estimate_scores(
            lambda query, noise=noise: Noised(exact_sum(query, values), noise),
            Target.numbered(3),
            10,
        )["scores"]
        assert found["accuracy"] == 500 / 1005 and found.get("auc") == (None if noise else 0.5)


def test_scores_are_released_and_charged_even_if_no_row_is_held_out(experiment, simulate):
    run = simulate(experiment(rows(), settings={"data.test_fraction": 1e-9}, epsilon=8.0))
    assert run.summary["private_scores"]["scores"] == {} and run.summary["epsilon"] > 7.9


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"privacy.statistics_epsilon": 7.9}, "must leave some for training"),
        ({"privacy.statistics_epsilon": 0.05}, r"would hide the scales of 2 columns.* examples"),
        ({"privacy.level": "local"}, "clients or more, and there are 3"),
        ({"data.normalize": True}, "scales the table already"),
        ({"data": {"source": "synthetic", "test_fraction": 0}}, "nothing to release"),
        (
            {"data.schema": None, "data.label": "binary", "privacy.secure": True},
            "init DATA --private",
        ),
        (
            {"privacy.statistics_epsilon": None, "data.learn_scales": True, "privacy.secure": True},
            "Set privacy.statistics_epsilon instead",
        ),
    ],
)
def test_refusals(experiment, simulate, settings, message):
    with pytest.raises(InputError, match=message):
        simulate(experiment(rows(), settings=settings, epsilon=8.0))


def test_a_deployment_refuses_scales_that_each_site_would_find_alone(experiment):
    settings = {"privacy": None, "data.learn_scales": True}
    with pytest.raises(InputError, match="a shift and a scale in the schema"):
        deployable(experiment(rows(), settings=settings, epsilon=8.0))


def test_a_comparisons_plain_arm_learns_the_scales_that_the_others_find(experiment):
    arms = design(experiment(rows(), epsilon=8.0), None, {}, ["pooled"])
    learns = {arm.name: bool(own.data.learn_scales) for arm, own in arms}
    assert learns == {"plain": True, "clipping": False, "epsilon-8": False, "pooled": True}
    only_there = {"privacy.statistics_epsilon": None}
    only_there["compare"] = {"private": {"privacy": {"statistics_epsilon": 4.0}}}
    arms = design(experiment(rows(), settings=only_there, epsilon=8.0), None, {}, ["pooled"])
    assert {arm.name: bool(own.data.learn_scales) for arm, own in arms} == learns
    for chosen in {"normalize": True}, {"learn_scales": False}:
        only_there["compare"]["plain"] = {"data": chosen}
        arms = design(experiment(rows(), settings=only_there, epsilon=8.0), None, {}, ["pooled"])
        assert not any(own.data.learn_scales for _, own in arms)


def test_a_plain_run_says_that_it_has_no_scales(experiment, capsys):
    fedsim.load_data(experiment(rows(), epsilon=8.0).updated({"privacy": None}))
    assert "no scale for 'age', 'income', so they are used as they are" in capsys.readouterr().err


def test_a_scale_of_one_stays_given():
    given = {"name": "dose", "type": "number", "shift": 0, "scale": 1}
    schema = Schema(format=1, label=LABELS["amount"], features=[given])
    assert open_names(Schema.model_validate(schema.to_dict()), True) == ["amount"]


def test_persons_that_differ_in_a_last_zero_are_not_merged(experiment):
    table = rows().assign(person=lambda frame: [f"{at}.5" for at in frame.index])
    settings = {"data.person_column": "person"}
    fedsim.load_data(experiment(table, settings=settings, epsilon=8.0))
    table.loc[9, "person"] = "3.50"
    with pytest.raises(InputError, match="line 11: 'person' has a fraction"):
        fedsim.load_data(experiment(table, settings=settings, epsilon=8.0))


def test_nor_are_they_merged_across_files(experiment, tmp_path):
    table = rows().assign(person=lambda frame: [f"{at}.5" for at in frame.index])
    settings = {"data.person_column": "person", "data.source": str(tmp_path / "year-*.csv")}
    table.to_csv(tmp_path / "year-1.csv", index=False)
    table[3:4].assign(person="03.5").to_csv(tmp_path / "year-2.csv", index=False)
    fedsim.load_data(given := experiment(table, settings=settings, epsilon=8.0))
    table[3:4].assign(person="3.50").to_csv(tmp_path / "year-2.csv", index=False)
    with pytest.raises(InputError, match=r"year-2\.csv, line 2: 'person' has a fraction"):
        fedsim.load_data(given)


def test_init_leads_to_a_secure_run_that_shows_its_covered_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows(1500).drop(columns=["person", "three", "amount"]).to_csv("rows.csv", index=False)

    def command(line):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        return " ".join(result.stdout.split())

    assert "Check the schema" in command("init rows.csv --private --set data.label=binary")
    draft = Path("rows.schema.json").read_text()
    assert not any(word in draft for word in ("shift", "scale", "read"))
    assert "6 steps at a sample rate of 1" in command("privacy rows.toml --set rounds=2")
    said = command("run rows.toml --set privacy.secure=true --set rounds=2 --out run")
    run = fedsim.load_run("run")
    released = run.summary["private_scores"]
    accuracy = f"{released['scores']['accuracy']:.1%} ± {released['errors']['accuracy']:.1%}"
    assert f"Noised test scores, covered by epsilon: accuracy {accuracy}" in said
    section = private_scores_section(run)
    assert section.title == "Scores that epsilon covers"
    assert ("Accuracy", accuracy) in section.tables[0].rows
    assert all("<svg" in chart.svg for chart in section.charts)


def test_init_has_the_scale_of_a_label_found_too_and_suggests_budgets_that_fit(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    cost = np.random.default_rng(0).normal(5e4, 1e4, 200)
    for name in "rows.csv", "held.csv":
        pd.DataFrame({"ward": ["a", "b"] * 100, "cost": cost}).to_csv(name, index=False)
    line = (
        "init --private --set data.source=rows.csv --set data.test=held.csv --set data.label=cost"
    )
    CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert fedsim.Experiment.load("rows.toml").privacy.statistics_epsilon == 1.5
    assert "--epsilon 2,4,8" in Path("rows.toml").read_text()
