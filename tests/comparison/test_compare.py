"""Real comparisons: what their runs share, how they end, and how they resume."""

import json

import pytest
import torch

import fedsim
from fedsim.comparison.plan import read_plan
from fedsim.errors import InputError, RunError
from fedsim.results.folder import holding
from fedsim.simulation.runner import Runner
from tests.support import datasets, small_mlp

RATES = {"client.optimizer.lr": [0.05, 0.5]}


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*") if file.is_file()}


def stop_in_run(monkeypatch, folder, error):
    play = Runner._play

    def play_or_stop(runner, number):
        if runner._folder == folder and number == 3:
            raise error
        return play(runner, number)

    monkeypatch.setattr(Runner, "_play", play_or_stop)


def test_private_arms_report_what_their_runs_spent(quick):
    comparison = quick({"privacy": {"level": "sample", "epsilon": 99.0}}, epsilons=[2], seeds=1)
    plain, clipping, private = (runs[0].summary for runs in comparison.runs.values())
    assert plain["privacy"] is None and clipping["privacy"]["noise_multiplier"] == 0
    assert 1.94 <= private["epsilon"] <= 2
    assert list(comparison.table["epsilon"].fillna(0)) == [0, 0, private["epsilon"]]
    assert list(comparison.table["paired"][1:]) == [True, True]


def test_an_arms_run_is_the_run_that_simulate_gives(quick, tmp_path):
    run = quick({"seed": 7}, vary=RATES).runs["client.optimizer.lr=0.5"][8]
    client = {"batch_size": 8, "optimizer": {"lr": 0.5}}
    experiment = fedsim.Experiment(seed=8, rounds=3, device="cpu", engine="loop", client=client)
    alone = fedsim.simulate(
        experiment, model=small_mlp, clients=datasets([20] * 3), out=tmp_path / "alone"
    )
    torch.testing.assert_close(run.state_dict(), alone.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("vary", "unshared"),
    [
        ({"data.test_fraction": [0.2, 0.5]}, ["split"]),
        ({"model.width": [4, 5]}, ["architecture", "initial weights"]),
        ({"model.scale": [1, 2]}, ["initial weights"]),
        ({"model.tag": ["a/b", "A_B"]}, []),
    ],
)
def test_pairing_is_judged_by_what_the_arms_really_share(quick, vary, unshared):
    def model(width=4, scale=1, tag=""):
        first = torch.nn.Linear(6, width)
        first.weight.data *= scale
        return torch.nn.Sequential(first, torch.nn.Linear(width, 3))

    comparison = quick(vary=vary, model=model, seeds=1)
    assert read_plan(comparison.path).arms[1].unshared == unshared
    assert comparison.table["paired"][1] == (not unshared)
    assert comparison.table["folder"].str.lower().is_unique


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"server.clients_per_round": [3, 4]}, "arm server.clients_per_round=4, seed 0: "),
        ({"data.test_fraction": [0.2, 0]}, "no test rows"),
    ],
)
def test_bad_input_in_the_last_arm_is_found_before_anything_is_written(
    quick, tmp_path, vary, message
):
    with pytest.raises(InputError, match=message):
        quick(vary=vary)
    assert not (tmp_path / "out").exists()


def test_an_arm_that_diverges_loses_no_other_and_is_not_run_again(quick, tmp_path):
    vary = {"client.optimizer.weight_decay": [1e30, 0]}
    table = quick(vary=vary).table
    assert list(table["status"]) == ["diverged", "finished"]
    assert list(table["test_accuracy"].isna()) == [True, False]
    before = stamps(tmp_path / "out" / table["folder"][0])
    quick(vary=vary, resume=True)
    assert before and stamps(tmp_path / "out" / table["folder"][0]) == before


@pytest.mark.parametrize(
    ("error", "raised"), [(KeyboardInterrupt(), KeyboardInterrupt), (OSError("full"), RunError)]
)
def test_resume_repeats_no_finished_run_and_changes_no_number(
    quick, tmp_path, monkeypatch, error, raised
):
    folder = tmp_path / "out"
    with monkeypatch.context() as patch, pytest.raises(raised, match=f"--out {folder} --resume"):
        stop_in_run(patch, folder / "client.optimizer.lr=0.5/seed-0", error)
        quick(vary=RATES, seeds=1)
    before = stamps(folder / "client.optimizer.lr=0.05/seed-0")
    resumed = quick(vary=RATES, seeds=2, resume=True)
    assert before and stamps(folder / "client.optimizer.lr=0.05/seed-0") == before
    assert resumed.table.equals(quick(vary=RATES, out="unbroken").table)


def test_resume_refuses_each_change_by_name(quick, tmp_path):
    quick(vary=RATES)
    before = (tmp_path / "out/comparison.json").read_text()
    for change, message in [
        ({"settings": {"rounds": 4}}, "rounds was 3 and is now 4"),
        ({"settings": {"seed": 1}}, "seed was 0 and is now 1"),
        ({"settings": {"compare.plain.client.epochs": 2}}, "client.epochs was 1 and is now 2"),
        ({"seeds": 1}, "seeds was 2 and is now 1"),
        ({"vary": {"client.optimizer.lr": [0.05]}}, "the arms were"),
        ({"clients": datasets([20] * 3, seed=1)}, "the data has changed"),
    ]:
        with pytest.raises(InputError, match=message):
            quick(**{"vary": RATES, "resume": True} | change)
    assert (tmp_path / "out/comparison.json").read_text() == before


def test_a_key_that_came_with_a_later_version_is_read_as_its_default(quick):
    file = quick(vary=RATES, seeds=1).path / "comparison.json"
    plan = json.loads(file.read_text())
    for arm in plan["arms"]:
        del arm["settings"]["server.evaluate_every"]
    file.write_text(json.dumps(plan))
    with pytest.raises(InputError, match="evaluate_every was None and is now 2"):
        quick({"server.evaluate_every": 2}, vary=RATES, resume=True)
    assert list(quick(vary=RATES, resume=True).table["seeds"]) == [2, 2]


@pytest.mark.parametrize(
    "vary", [{"model": ["mlp", "linear"]}, {"model.name": ["mlp"]}, {"data.source": ["digits"]}]
)
def test_a_key_that_an_object_replaces_cannot_be_varied(quick, vary):
    with pytest.raises(InputError, match="takes its place"):
        quick(vary=vary)


def test_a_folder_is_never_written_over_or_shared(quick, tmp_path):
    arguments = {"vary": RATES, "seeds": 1}
    folder = quick(**arguments).path
    with pytest.raises(InputError, match="already holds a comparison"):
        quick(**arguments)
    with pytest.raises(InputError, match="is not empty"):
        quick(**arguments, out=".", resume=True)
    assert list(tmp_path.iterdir()) == [folder]
    with holding(folder), pytest.raises(InputError, match="in use"):
        quick(**arguments, resume=True)
    for text, message in [(json.dumps({"format": 99}), "Upgrade fedsim"), ("{", "is damaged")]:
        (folder / "comparison.json").write_text(text)
        with pytest.raises(InputError, match=message):
            quick(**arguments, resume=True)
