"""Budgets, ledgers and refusals in whole runs."""

import json
import shutil

import pytest
import torch
from flwr.serverapp import strategy as flower
from torch import nn
from torch.utils.data import TensorDataset

import fedsim
from fedsim.errors import InputError, RunError
from fedsim.extend import Method
from fedsim.privacy import accounting
from fedsim.privacy.guarantee import rounded_up
from fedsim.simulation.forecast import forecast
from tests.clients.zoo import Centring, Counting, Remembering
from tests.simulation.test_resume import assert_same_run, stop_after
from tests.support import CLASSES, datasets

LEVELS = ["sample", "client", "local"]


def ledger_of(run):
    header, *entries = map(json.loads, (run.path / "ledger.jsonl").read_text().splitlines())
    return header, entries


def audited_epsilons(run):
    """Each account's epsilon, from the ledger file alone."""
    header, entries = ledger_of(run)
    steps = [0] * len(header["sample_rates"])
    for entry in entries:
        for account, count in zip(entry["accounts"], entry["steps"], strict=True):
            steps[account] += count
    accounts = zip(header["sample_rates"], header["noise_multipliers"], steps, strict=True)
    return [accounting.epsilon(*account, run.summary["delta"]) for account in accounts]


@pytest.mark.parametrize("level", LEVELS)
def test_a_calibrated_run_spends_its_target_and_says_what_it_means(quick, level):
    server = {"clients_per_round": 3, "evaluate_every": 2}
    run = quick({"privacy": {"level": level, "epsilon": 3}, "server": server})
    spent, curve = run.summary["epsilon"], run.rounds.epsilon.dropna()
    assert 0.97 * 3 <= max(audited_epsilons(run)) <= spent * 1.005 and spent <= 3
    assert curve.is_monotonic_increasing and curve.iloc[0] < curve.iloc[-1] == spent
    assert run.clients.epsilon.max() == spent
    words = run.summary["privacy"]["guarantee"]
    assert words.keys() >= {"Protects", "Against", "Assumes", "Not covered"}
    assert f"Epsilon {rounded_up(spent)} at delta 1e-05" in words["Guarantee"]
    assert "not itself a private release" in words["Randomness"]


def test_clipping_alone_claims_nothing(quick):
    run = quick({"privacy": {"level": "sample", "noise_multiplier": 0, "clip": 0.01}})
    assert run.summary["epsilon"] is run.summary["delta"] is None
    assert run.rounds.epsilon.isna().all() and (run.rounds.clipped_share == 1).all()


@pytest.mark.parametrize(
    "privacy",
    [
        *({"level": level} for level in LEVELS),
        {"level": "client", "clip": "adaptive", "count_noise": 3},
    ],
)
def test_a_seeded_round_that_is_replayed_is_charged_once(quick, tmp_path, privacy):
    settings = {"privacy": privacy | {"noise_multiplier": 2}, "server.clients_per_round": 3}
    checkpoint = tmp_path / "run/checkpoint"
    for number in (2, 4):
        with pytest.raises(KeyboardInterrupt):
            quick(settings, on_round=stop_after(number), resume=True)
        if number == 2:
            shutil.copytree(checkpoint, tmp_path / "early")
    shutil.copytree(tmp_path / "early", checkpoint, dirs_exist_ok=True)  # as a kill leaves it
    with (tmp_path / "run/ledger.jsonl").open("a") as ledger:
        ledger.write('{"round": 5, "acc')
    resumed, unbroken = quick(settings, resume=True), quick(settings, out="unbroken")
    assert_same_run(resumed, unbroken)
    assert ledger_of(resumed) == ledger_of(unbroken)


@pytest.mark.parametrize("level", LEVELS)
def test_a_secure_round_is_on_disk_first_and_is_charged_again(quick, tmp_path, level):
    class Crashing(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            lines = (tmp_path / "run/ledger.jsonl").read_text().splitlines()
            assert json.loads(lines[-1])["round"] == server_round
            if len(lines) == 4:
                raise KeyboardInterrupt
            return super().aggregate_train(server_round, replies)

    settings = {"privacy": {"level": level, "epsilon": 3, "secure": True}, "data.num_classes": 3}
    with pytest.raises(KeyboardInterrupt):
        quick(settings, strategy=Crashing)
    run = quick(settings, strategy=Crashing, resume=True)
    assert [entry["round"] for entry in ledger_of(run)[1]] == [1, 2, 3, 3, 4, 5]
    assert (run.summary["status"], run.summary["rounds"]) == ("budget spent", 5)
    assert 0.97 * 3 <= run.summary["epsilon"] <= 3


@pytest.mark.parametrize("level", LEVELS)
def test_more_rounds_need_more_epsilon_and_never_change_the_noise(quick, level):
    settings = {"privacy": {"level": level, "epsilon": 2}, "rounds": 3}
    noise = quick(settings).summary["privacy"]["noise_multiplier"]
    stopped = quick(settings | {"rounds": 5}, resume=True).summary
    assert (stopped["status"], stopped["rounds"]) == ("budget spent", 3)
    assert "would pass the privacy budget" in stopped["message"]
    with pytest.raises(InputError, match=r"privacy\.epsilon was 2\.0 and is now 1\.0"):
        quick(settings | {"rounds": 5, "privacy.epsilon": 1}, resume=True)

    run = quick(settings | {"rounds": 5, "privacy.epsilon": 8}, resume=True)
    assert (run.summary["rounds"], run.summary["privacy"]["noise_multiplier"]) == (5, noise)
    assert 2 < run.summary["epsilon"] < 4
    again = quick({"privacy": run.settings["privacy"], "rounds": 5}, out="again")
    torch.testing.assert_close(again.state_dict(), run.state_dict(), atol=0, rtol=0)


def test_a_client_that_cannot_pay_sits_out_while_the_others_go_on(quick, caplog):
    privacy = {"level": "sample", "noise_multiplier": 2, "epsilon": 3.5}
    run = quick({"privacy": privacy, "data.test_fraction": 0}, clients=datasets([4, 60]))
    assert run.clients.rounds.tolist() == [2, 6]
    assert max(audited_epsilons(run)) <= 3.5
    assert "sit out" in caplog.text


class Breaking(Method):
    """Every client raises in these rounds."""

    def __init__(self, rounds):
        self.rounds = rounds
        self.fits = 0

    def fit(self, client):
        self.fits += 1
        if (self.fits + 4) // 5 in self.rounds:
            raise ValueError("it broke")
        return (yield from super().fit(client))


@pytest.mark.parametrize("level", ["client", "local"])
@pytest.mark.parametrize(
    ("failing", "rounds", "when"), [([1], 1, "the run"), ([3, 4, 5, 6], 6, "the last 4 rounds")]
)
def test_a_run_that_ends_on_noise_alone_plays_every_round_and_has_failed(
    quick, tmp_path, level, failing, rounds, when
):
    class Ending:
        def on_fit_end(self, context):
            ends.append(context.round)

    settings, ends = {"privacy": {"level": level, "noise_multiplier": 1}, "rounds": rounds}, []
    for resume in (False, True):
        with pytest.raises(RunError, match=f"in {when}, so only noise.*0, 1, 2, 3, 4: .*it broke"):
            quick(settings, method=Breaking(failing), callbacks=[Ending()], resume=resume)
    run = fedsim.load_run(tmp_path / "run")
    assert run.summary["status"] == "failed" and ends == [rounds] * 2
    assert [entry["round"] for entry in ledger_of(run)[1]] == list(range(1, rounds + 1))
    assert run.summary["epsilon"] == pytest.approx(max(audited_epsilons(run)), rel=0.01)
    assert (run.rounds.pseudo_gradient_norm > 0).all()


def test_a_private_run_that_recovers_from_failures_has_finished(quick):
    settings = {"privacy": {"level": "client", "noise_multiplier": 1}}
    run = quick(settings, method=Breaking([1, 2, 3, 5, 6]))
    assert run.summary["status"] == "finished"
    assert run.rounds.failed.tolist() == [5, 5, 5, 0, 5, 5]


@pytest.mark.parametrize("level", ["client", "local"])
def test_a_private_run_without_a_finite_update_has_diverged(quick, tmp_path, level):
    settings = {"privacy": {"level": level, "noise_multiplier": 1}}
    with pytest.raises(RunError, match="not finite"):
        quick(settings | {"client.optimizer.weight_decay": 1e38, "client.epochs": 3})
    summary = fedsim.load_run(tmp_path / "run").summary
    assert (summary["status"], summary["rounds"]) == ("diverged", 6)


def test_a_ledger_that_has_lost_steps_is_refused(quick):
    settings = {"privacy": {"level": "client", "noise_multiplier": 1}}
    (quick(settings).path / "ledger.jsonl").unlink()
    with pytest.raises(InputError, match="the spend is unknown"):
        quick(settings, resume=True)


def around(*layers):
    return lambda: nn.Sequential(*layers, nn.Linear(6, CLASSES))


def running_instance_norm():
    norm = nn.InstanceNorm1d(2, track_running_stats=True)
    return around(nn.Unflatten(1, (2, 3)), norm, nn.Flatten())()


@pytest.mark.parametrize(
    ("level", "model", "message"),
    [
        ("sample", around(nn.BatchNorm1d(6)), "mixes examples. Use nn.GroupNorm"),
        ("sample", around(nn.BatchNorm1d(6).requires_grad_(False)), "GroupNorm"),
        ("sample", around(nn.BatchNorm1d(6, affine=False, track_running_stats=False)), "GroupNorm"),
        ("sample", running_instance_norm, "running statistics. Use nn.GroupNorm"),
        ("sample", lambda: Centring(), "rest of its batch. Normalise within each example"),
        *((level, lambda: Remembering(), "parameter 'first'.*remove it") for level in LEVELS),
        *((level, lambda: Counting(), "buffer 'rows'.*remove it") for level in LEVELS),
        *((level, around(nn.BatchNorm1d(6)), "running_mean.*GroupNorm") for level in LEVELS[1:]),
    ],
)
def test_models_that_a_level_does_not_cover(quick, level, model, message):
    with pytest.raises(InputError, match=message):
        quick({"privacy": {"level": level, "noise_multiplier": 1}}, model=model)


@pytest.mark.parametrize(
    ("level", "strategy"),
    [
        *(
            ("client", name)
            for name in ("FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "Bulyan")
        ),
        *((level, "QFedAvg") for level in LEVELS),
    ],
)
def test_strategies_that_a_level_does_not_cover(quick, level, strategy):
    with pytest.raises(InputError, match=f"{strategy} .*Use FedAvg"):
        quick({"privacy": {"level": level, "noise_multiplier": 1}, "server.strategy": strategy})


def test_a_strategy_may_not_add_its_own_noise_or_sampling(quick):
    settings = {"privacy": {"level": "client", "noise_multiplier": 1}}
    wrapper = flower.DifferentialPrivacyServerSideFixedClipping
    with pytest.raises(InputError, match="Pass the strategy that it wraps"):
        quick(settings, strategy=lambda: wrapper(flower.FedAvg(), 1.0, 1.0, 5))
    with pytest.raises(RunError, match=r"server\.clients_per_round"):
        quick(settings, strategy=lambda: flower.FedAvg(fraction_train=0.5))


@pytest.mark.parametrize(
    ("privacy", "message"),
    [
        ({"level": "client"}, "give epsilon or noise_multiplier"),
        ({"level": "local", "epsilon": 1, "clip": "adaptive"}, 'needs level = "client"'),
        ({"level": "client", "epsilon": 1, "microbatch_size": 2}, 'needs level = "sample"'),
        ({"level": "client", "epsilon": 1, "clip": 0}, "above 0"),
        ({"level": "client", "noise_multiplier": 1, "clip": "adaptive"}, "count_noise: 0.25 must"),
        ({"level": "client", "noise_multiplier": 1, "epsilon": 0.1}, "does not pay for one round"),
    ],
)
def test_settings_that_prove_nothing(quick, privacy, message):
    with pytest.raises(InputError, match=message):
        quick({"privacy": privacy})


@pytest.mark.parametrize(("level", "warns"), [("sample", True), ("client", False)])
def test_a_delta_above_one_over_the_units_gets_a_warning(quick, caplog, level, warns):
    quick({"privacy": {"level": level, "noise_multiplier": 1, "delta": 0.1}, "rounds": 1})
    assert ("above one over the" in caplog.text) == warns


def test_the_forecast_is_what_the_run_spends(tmp_path, no_report):
    experiment = fedsim.Experiment(
        rounds=4,
        data={"source": "digits", "partition": "quantity"},
        model="linear",
        server={"clients_per_round": 3},
        privacy={"level": "sample", "noise_multiplier": 1.5},
    )
    run = fedsim.simulate(experiment, out=tmp_path, verbose=False)
    assert forecast(experiment)["epsilon"] == run.summary["epsilon"]


def test_a_printed_epsilon_is_rounded_up():
    assert [rounded_up(e) for e in (2.99901, 3.0, 0.123401, 12341)] == ["3", "3", "0.1235", "12350"]


@pytest.mark.parametrize("level", LEVELS)
def test_an_embedding_that_rewrites_its_rows_is_refused(quick, level):
    def model():
        table = nn.Embedding.from_pretrained(torch.zeros(5, 6), max_norm=1)
        return around(table, nn.Flatten())()

    clients = [TensorDataset(torch.arange(3)[:, None], torch.arange(3))]
    with pytest.raises(InputError, match="Remove max_norm"):
        quick({"privacy": {"level": level, "epsilon": 1}}, model=model, clients=clients)


def test_an_interrupted_extension_leaves_no_older_epsilon(quick):
    settings = {"privacy": {"level": "client", "noise_multiplier": 2}}
    first = quick(settings | {"rounds": 2})
    with pytest.raises(KeyboardInterrupt):
        quick(settings, resume=True, on_round=stop_after(4))
    assert fedsim.load_run(first.path).summary["epsilon"] > first.summary["epsilon"]
    assert not (first.path / "clients.csv").exists()


def test_a_replay_under_a_raised_budget_is_recorded_as_it_ran(quick, tmp_path):
    privacy = {"level": "sample", "noise_multiplier": 2, "epsilon": 3.5}
    settings, clients = {"privacy": privacy, "data.test_fraction": 0}, datasets([4, 60])
    checkpoint = quick(settings | {"rounds": 2}, clients=clients).path / "checkpoint"
    shutil.copytree(checkpoint, tmp_path / "early")
    quick(settings, clients=clients, resume=True)
    shutil.copytree(tmp_path / "early", checkpoint, dirs_exist_ok=True)
    run = quick(settings | {"privacy.epsilon": 9}, clients=clients, resume=True)
    assert [entry["accounts"] for entry in ledger_of(run)[1]] == [[0, 1]] * 6


def test_an_extension_is_not_judged_by_noise_that_it_will_not_use(quick):
    privacy = {"level": "client", "epsilon": 3, "clip": "adaptive", "count_noise": 1.2}
    quick({"privacy": privacy, "rounds": 1})
    longer = {"privacy": privacy | {"epsilon": 3.1}, "rounds": 40}
    assert quick(longer, resume=True).summary["status"] == "budget spent"
