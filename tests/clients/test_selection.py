"""Which engine is chosen, how it cuts a cohort, and what it does when a client fails."""

import logging
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedsim.clients.task import Recipe
from fedsim.errors import InputError
from fedsim.extend import layer_rule
from fedsim.optim import SGDConfig
from fedsim.vmap import rules
from tests.clients.zoo import VOCABULARY, Attention, parametrised
from tests.support import CLASSES, client_data, make_engine, small_mlp, train_all

RECIPE = Recipe(SGDConfig(0.1), batch_size=4)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Stashed(nn.Linear):
    """Reaches its bias through a list, where no per-client copy can be swapped in."""

    def __init__(self, *shape):
        super().__init__(*shape)
        self.stash = [self.bias]

    def forward(self, x):
        return x @ self.weight.T + self.stash[0]


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x))


class Dropping(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.5, self.training))


class InsistsOnFloat32(nn.Linear):
    def forward(self, x):
        return super().forward(x.float())


@pytest.mark.parametrize(("kind", "cause"), [(Branching, "control flow"), (Stashed, "bias")])
def test_a_model_that_cannot_be_batched_is_an_error_or_a_stated_fallback(kind, cause, caplog):
    model, data = kind(6, CLASSES).double(), client_data([8, 8])
    with pytest.raises(InputError, match=f'{cause}.*engine = "loop"'):
        make_engine("batched", model, data, RECIPE)
    with caplog.at_level(logging.INFO):
        assert make_engine("auto", model, data, RECIPE).name == "loop"
    (message,) = caplog.messages
    assert cause in message
    assert "\n" not in message


def test_a_users_rule_is_called_and_checked(monkeypatch):
    monkeypatch.setattr(rules, "USER_RULES", found := {})
    monkeypatch.setattr("fedsim.clients.batched.stack.USER_RULES", found)
    model, data = small_mlp().double(), client_data([8, 8])
    layer_rule(torch.tanh)(lambda copies, x: copies.stacked(lambda stack: stack.flip(0).tanh(), x))
    with pytest.raises(InputError, match="differed from the loop"):
        make_engine("batched", model, data, RECIPE)
    layer_rule(torch.tanh)(lambda copies, x: copies.stacked(torch.tanh, x))
    assert make_engine("batched", model, data, RECIPE).name == "batched"


def test_the_trial_catches_a_rule_that_gives_a_wrong_answer(monkeypatch):
    monkeypatch.setitem(rules.RULES, torch.tanh, lambda copies, x: 1.01 * x.tanh())
    with pytest.raises(InputError, match="differed from the loop"):
        make_engine("batched", small_mlp().double(), client_data([8, 8]), RECIPE)


@pytest.mark.parametrize(
    ("factory", "sizes", "chunk_bytes", "reason"),
    [
        (small_mlp, [8], 2**27, "only one client"),
        (small_mlp, [8, 8], 1, "fit in a chunk"),
        (parametrised, [6, 7, 10, 11], 2**27, "cannot be padded"),
    ],
)
def test_auto_says_why_the_loop_is_faster(factory, sizes, chunk_bytes, reason, caplog):
    data = client_data(sizes)
    with caplog.at_level(logging.INFO):
        assert make_engine("auto", factory().double(), data, RECIPE, chunk_bytes).name == "loop"
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("kind", "may_pad"), [(Dropping, True), (Noisy, False), (InsistsOnFloat32, True)]
)
def test_auto_batches_these(kind, may_pad):
    engine = make_engine("auto", kind(6, CLASSES), client_data([8, 8], dtype=torch.float32), RECIPE)
    assert (engine.name, engine.may_pad) == ("batched", may_pad)


@pytest.mark.parametrize("setting", ["loop", "batched"])
def test_dropout_repeats_differs_among_clients_and_spares_the_global_generator(setting):
    model, data = Dropping(6, CLASSES).double(), client_data([4, 4, 4])
    data.examples.x[:], data.examples.y[:] = 1, 0
    engine = make_engine(setting, model, data, RECIPE)
    state = torch.get_rng_state()
    first = train_all(engine, model, data, RECIPE)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(99)
    torch.testing.assert_close(train_all(engine, model, data, RECIPE), first, atol=0, rtol=0)
    assert len({tuple(result["update"].tolist()) for result in first.values()}) == 3


@pytest.mark.parametrize("setting", ["loop", "batched"])
def test_only_the_client_at_fault_fails(setting):
    model, data = Attention().double(), client_data([4] * 5, (5,), vocabulary=VOCABULARY)
    engine = make_engine(setting, model, data, RECIPE)
    expected = train_all(engine, model, data, RECIPE)
    data.examples.x[data.rows_of(2)[0], 0] = (
        VOCABULARY  # in one joined table, the next client's token 0
    )
    results = train_all(engine, model, data, RECIPE)
    assert "index" in results.pop(2).lower()
    del expected[2]
    torch.testing.assert_close(results, expected, atol=1e-12, rtol=0)


def test_chunks_cover_the_cohort_within_their_memory():
    model, data = small_mlp().double(), client_data([12] * 10)
    room = 4 * make_engine("batched", model, data, RECIPE)._bytes_for(RECIPE, 0, (4, 4, 4))
    engine = make_engine("batched", model, data, RECIPE, room + 1)
    assert list(engine.chunks(RECIPE, range(10))) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


def test_a_large_cohort_is_cut_on_a_cpu_however_small_its_clients():
    engine = make_engine("batched", small_mlp().double(), client_data([2] * 2100), RECIPE)
    assert [len(chunk) for chunk in engine.chunks(RECIPE, range(2100))] == [1024, 1024, 52]


def test_the_engines_and_the_learner_import_with_torch_alone():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['flwr', 'opacus', 'pydantic', 'pandas']));"
        "import fedsim.clients.selection, fedsim.models; from fedsim import Learner, monitor"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
