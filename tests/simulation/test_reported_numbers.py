"""Numbers that a method, a strategy or a callback reports become columns."""

import numpy as np
import pytest
import torch
from flwr.serverapp.strategy import FedAvg

from fedsim.extend import Method, Training
from fedsim.results.report.reported import reported_section
from fedsim.results.tables import GrowingTable
from tests.support import datasets

SIZES = np.array([20, 13, 9])
ALL_ROWS = {"data.test_fraction": 0, "rounds": 4}


class OneByOne(Method):
    def fit(self, client):
        client.metrics["id"] = client.id
        if client.round >= 3 and client.id:
            client.metrics["late, and some"] = torch.tensor(client.id * 2.0)
        return (yield Training(client.received))

    def server_update(self, server):
        server.metrics["share"] = server.share
        return server.mean


class Stacked(Method):
    def fit_cohort(self, cohort):
        cohort.metrics |= {"id": cohort.ids, "round": cohort.round}
        return Training(cohort.received)


class Counting(FedAvg):
    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        metrics["replies"] = len(replies)
        return arrays, metrics


class Noting:
    def on_round_begin(self, context):
        context.metrics["early"] = -context.round

    def on_round_end(self, context):
        context.metrics["twice"] = 2 * context.round
        context.metrics["clip"] = 7

    def on_epoch_end(self, context):
        context.metrics["client"] = context.client


def test_a_methods_numbers_are_averaged_over_those_who_gave_them(quick):
    quick(ALL_ROWS | {"rounds": 2}, method=OneByOne(), clients=datasets(SIZES))
    rounds = quick(ALL_ROWS, method=OneByOne(), clients=datasets(SIZES), resume=True).rounds
    assert list(rounds.client_id) == pytest.approx([(13 + 2 * 9) / 42] * 4)
    late = [np.nan] * 2 + [(2 * 13 + 4 * 9) / 22] * 2
    assert list(rounds["client_late, and some"]) == pytest.approx(late, nan_ok=True)
    assert list(rounds.server_share) == [1] * 4
    titles = {chart.title for chart in reported_section(rounds).charts}
    assert titles == {"client_id", "client_late, and some", "server_share"}


def test_those_of_a_cohort_a_strategy_and_callbacks(quick):
    objects = {"callbacks": [Noting()], "client_callbacks": [Noting()], "strategy": Counting}
    last = quick(ALL_ROWS, method=Stacked(), clients=datasets(SIZES), **objects).rounds.iloc[-1]
    expected = {"client_id": 31 / 42, "client_client": 31 / 42, "client_round": 4}
    expected |= {"server_replies": 3, "server_early": -4, "server_twice": 8, "server_clip": 7}
    assert last.filter(regex="^(client|server)_").to_dict() == pytest.approx(expected)


@pytest.mark.parametrize("level", ["sample", "client", "local"])
def test_under_privacy_only_the_servers_are_kept(level, quick):
    privacy = {"level": level, "noise_multiplier": 1.0}
    rounds = quick({"privacy": privacy, "rounds": 2}, method=Stacked(), callbacks=[Noting()]).rounds
    assert list(rounds.filter(regex="^(client|server)_")) == [
        "server_early",
        "server_clip",
        "server_twice",
    ]


def test_what_is_no_number_fails_with_its_name(quick):
    class Wordy(Method):
        def fit(self, client):
            client.metrics["mood"] = "fine"
            return client.received

    with pytest.raises(RuntimeError, match=r"metrics\['mood'\] should be a number"):
        quick({"rounds": 1}, method=Wordy())


def test_an_error_in_personalize_shows_its_traceback_once(quick, caplog):
    class Careless(Method):
        def personalize(self, client):
            return client.state["head"]

    quick({"rounds": 2, "server.evaluate_every": 1}, method=Careless())
    assert caplog.text.count('return client.state["head"]') == 1


def test_a_column_that_came_after_the_checkpoint_goes_with_its_rows(tmp_path):
    table = GrowingTable(path := tmp_path / "rounds.csv")
    table.append({"round": 1, "loss": -0.25, "client_a": None})
    mark, before = table.mark, path.read_text()
    table.append({"round": 2, "loss": 0.5, "unknown": 1, "client_b": 3})
    assert path.read_text() == "round,loss,client_a,client_b\n1,-0.25,,\n2,0.5,,3\n"
    GrowingTable(path, table.mark)
    resumed = GrowingTable(path, mark)
    resumed.cut_to(mark)
    assert (path.read_text(), resumed.mark) == (before, mark)
