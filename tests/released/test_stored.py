"""What users stored with format 1 opens, reports, predicts and resumes, with its spend intact."""

import shutil
from contextlib import suppress
from pathlib import Path

import pytest

import fedsim
from tests.released import cases
from tests.released.cases import FORMAT_1, assert_same, command, experiment, ledger, result
from tests.released.deployment import deployment

RECORDED = cases.recorded("stored")


def stored(name):
    return shutil.copytree(FORMAT_1 / name, Path(name).resolve())


def spend(folder):
    """Each round that was charged, and the noise that it was charged for."""
    path = folder / "ledger.jsonl"
    header, *rounds = ledger(path) if path.exists() else [{}]
    charged = [(entry["round"], entry["accounts"], entry["steps"]) for entry in rounds]
    return header.get("noise_multipliers"), charged


def has_a_report(folder):
    command("report", folder)
    return "<svg" in (folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", cases.STORED)
def test_a_run_opens_reports_and_predicts(name):
    run, expected = fedsim.load_run(stored(name)), RECORDED[name]
    assert run.is_complete == (name == "finished")
    assert_same(result(run), expected["stored"])
    assert run.statistics["round"].tolist() == run.rounds["round"].tolist()
    assert run.classes["client"].tolist() == ["east", "north", "west"]
    assert cases.predictions(run.path) == pytest.approx(expected["predictions"], abs=1e-5)
    assert has_a_report(run.path)


@pytest.mark.parametrize("name", cases.STORED)
def test_a_run_resumes_to_the_end_that_it_would_have_had(name, no_report):
    folder, longer = stored(name), {"rounds": 6} if name == "finished" else {}
    (noise, charged), rows = spend(folder), (folder / "rounds.csv").read_bytes()
    given = experiment(cases.STORED[name] | longer)
    run = fedsim.simulate(given, out=folder, resume=True, verbose=False)
    assert_same(result(run), RECORDED[name]["resumed"])
    assert (folder / "rounds.csv").read_bytes().startswith(rows)
    assert (spend(folder)[0], spend(folder)[1][: len(charged)]) == (noise, charged)


@pytest.mark.parametrize("name", ["sample", "client", "private-table", "local", "killed"])
def test_a_resumed_run_is_told_if_its_guarantee_does_not_hold(name, no_report, caplog):
    causes = {"private-table": "one cell", "local": None, "killed": "rounded"}
    cause, folder = causes.get(name, "held out by position"), stored(name)
    given = experiment(cases.STORED.get(name, cases.KILLED))
    for _ in range(2):  # nor does it forget, once a later fedsim has saved it
        run = fedsim.simulate(given, out=folder, resume=True, verbose=False)
        warning = run.summary["privacy"]["guarantee"].get("Warning")
        assert (cause in warning and warning in caplog.text) if cause else warning is None


def test_a_secure_run_that_was_killed_has_paid_for_its_lost_round(no_report):
    folder = stored("killed")
    assert fedsim.load_run(folder).summary["status"] == "running"
    run = fedsim.simulate(experiment(cases.KILLED), out=folder, resume=True, verbose=False)
    assert (run.summary["status"], run.summary["rounds"]) == ("budget spent", 3)
    assert [round for round, *_ in spend(folder)[1]] == [1, 2, 3, 3]
    assert_same(run.summary, RECORDED["killed"])


def test_a_comparison_reports_and_resumes():
    folder = stored("comparison")
    assert has_a_report(folder)
    given = experiment(cases.COMPARED)
    comparison = fedsim.compare(given, seeds=1, out=folder, resume=True, verbose=False)
    assert list(comparison.runs) == list(RECORDED["comparison"])
    for arm, expected in RECORDED["comparison"].items():
        assert_same(result(comparison.runs[arm][0]), expected)


def test_a_learners_checkpoint_trains_on():
    assert_same(cases.learner_epoch(load=FORMAT_1 / "learner.pt"), RECORDED["learner"])


@pytest.fixture
def federation(no_report, no_notices):
    """It was stopped in round 3 of 4, which only the site `east` had been charged for."""
    made = deployment()
    for file in [path for path in made.home.rglob("*") if path.is_file()]:
        if file.suffix not in (".key", ".crt", ".pub"):  # which are not stored
            file.unlink()
    shutil.copytree(FORMAT_1 / "deployment", made.home, dirs_exist_ok=True)
    return made


def rounds_paid(federation, site):
    return [entry["round"] for entry in ledger(federation.site(site) / "ledger.jsonl")[1:]]


def test_a_deployed_run_resumes_within_the_sites_budgets(federation):
    assert fedsim.load_run(federation.home / "run").summary["rounds"] == 2
    run = federation.deploy(resume=True)
    assert rounds_paid(federation, "east") == [1, 2, 3, 3]
    assert rounds_paid(federation, "west")[:3] == [1, 2, 3]
    assert run.summary["rounds"] >= 3
    assert 2.9 < run.summary["epsilon"] <= 3


def test_a_sites_ledger_binds_a_new_run(federation):
    """Its budget pays for four rounds, or for three if the new ones cost a hair more."""
    with suppress(RuntimeError):  # it fails if all its sites have declined three times
        federation.deploy(out="another")
    assert rounds_paid(federation, "east") in ([1, 2, 3], [1, 2, 3, 1])
    assert rounds_paid(federation, "west") in ([1, 2, 1], [1, 2, 1, 2])
