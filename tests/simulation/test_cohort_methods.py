"""Methods that act on a stacked cohort, against the same ones written for one client."""

import pytest
import torch
from torch import nn

from fedsim.clients.states import ClientStates
from fedsim.extend import Method, Training
from tests.support import datasets

SIZES = [9, 4, 12, 7, 9, 20]


def without_statistics():
    return nn.Sequential(nn.Linear(6, 3, bias=False), nn.BatchNorm1d(3, track_running_stats=False))


class OneByOne(Method):
    """A model of its own, which it trains for longer, and a correction from its last update."""

    def fit(self, client):
        x = client.received
        own = client.state or client.initial
        drift = {name: (own[name] - x[name]) / client.examples for name in x}
        client.state = yield Training(own, epochs=2)
        return (yield Training(x, correction=drift))

    def personalize(self, client):
        return client.state or client.initial


class Stacked(Method):
    def client_state(self, model):
        return model.state_dict()

    def fit_cohort(self, cohort):
        x, own = cohort.received, cohort.state
        drift = {n: (own[n] - x[n]) / cohort.each(cohort.examples, x[n]) for n in x}
        cohort.state = yield Training(own, epochs=2)
        return (yield Training(x, correction=drift))

    def personalize(self, client):
        return client.state


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("privacy", [None, {"level": "client", "noise_multiplier": 0.1}])
def test_both_ways_of_writing_a_method_agree(engine, privacy, quick, tmp_path):
    settings = {"engine": engine, "privacy": privacy, "server.clients_per_round": 3}
    one, other = (
        quick(settings, clients=datasets(SIZES), method=kind(), out=tmp_path / kind.__name__)
        for kind in (OneByOne, Stacked)
    )
    for client in None, *one.clients.client[one.clients.rounds > 0]:
        torch.testing.assert_close(other.state_dict(client), one.state_dict(client))
    assert list(other.rounds.train_loss) == pytest.approx(list(one.rounds.train_loss), nan_ok=True)


@pytest.mark.parametrize(("level", "together"), [(None, 6), ("client", 1), ("local", 1)])
def test_under_privacy_a_users_method_sees_one_client_at_a_time(level, together, quick):
    seen = set()

    class Peeking(Method):
        def fit_cohort(self, cohort):
            seen.add(len(cohort.ids))
            return (yield Training(cohort.received))

    privacy = level and {"level": level, "noise_multiplier": 0.1}
    quick({"privacy": privacy}, clients=datasets(SIZES), method=Peeking())
    assert seen == {together}


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("fault", ["raises", "nan"])
def test_a_client_that_fails_takes_no_other_with_it(fault, engine, quick, tmp_path):
    def play(kind):
        clients = datasets([8, 8, 1 if fault == "raises" else 8, 12])  # batch norm needs two rows
        if fault == "nan":
            clients[2].tensors[0].fill_(3e38)
        objects = {"clients": clients, "method": kind(), "model": without_statistics}
        settings = {"engine": engine, "data.test_fraction": 0}
        return quick(settings, out=tmp_path / kind.__name__, **objects)

    one, other = play(OneByOne), play(Stacked)
    assert set(other.rounds.failed) == {1}
    for client in None, 0, 1, 3:
        torch.testing.assert_close(other.state_dict(client), one.state_dict(client))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: Training(c.received, sample_weights=torch.ones(3)), "Write fit"),
        (lambda c: Training({n: t[None] for n, t in c.received.items()}), r"or \(5, "),
        (lambda c: c.state.update(a=torch.ones(5)) or Training(c.received), "cohort.state has"),
    ],
)
def test_a_faulty_one_is_explained(change, message, quick):
    class Faulty(Method):
        def fit_cohort(self, cohort):
            return (yield change(cohort))

    with pytest.raises(RuntimeError, match=message):
        quick(method=Faulty())


def test_a_snapshot_keeps_the_table_as_it_was_through_any_writes():
    source, states, plain, kept = torch.Generator().manual_seed(0), ClientStates(), {}, []
    for _ in range(30):
        kept.append((states.snapshot(), dict(plain)))
        clients = torch.randperm(40, generator=source)[:5].tolist()
        rows = torch.rand(5, 3, generator=source)
        states.table.put(clients, {"a": rows})
        plain |= zip(clients, rows.tolist(), strict=True)
    for snapshot, expected in kept[1:]:
        (restored := ClientStates()).load_state_dict(snapshot.state_dict())
        assert restored.table.places.keys() == expected.keys()
        assert restored.table.get(expected)["a"].tolist() == list(expected.values())


def test_a_subclass_cannot_pass_by_its_parents_cohort_method_in_silence(quick):
    class Mixed(Stacked):
        def fit(self, client):
            return (yield from super().fit(client))

    with pytest.raises(RuntimeError, match="pass by this class's fit_cohort"):
        quick(method=Mixed())


def test_one_clients_edit_of_its_weights_breaks_no_others_graph(quick):
    class Editing(Method):
        def fit(self, client):
            trained = yield Training(client.received)
            factor = torch.ones((), requires_grad=True)
            loss = sum((factor * weights).sum() for weights in trained.values())
            yield Training(client.received)
            loss.backward()
            return {name: weights.mul_(0.9) for name, weights in trained.items()}

    assert set(quick(method=Editing()).rounds.failed) == {0}
