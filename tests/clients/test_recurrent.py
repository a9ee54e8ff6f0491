"""The rule for recurrent layers, against torch's own layer on one copy at a time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call

from fedsim.vmap import program, rules

KINDS = {"lstm": nn.LSTM, "gru": nn.GRU, "tanh": nn.RNN, "relu": nn.RNN}


class Reader(nn.Module):
    """Every output and last state counts."""

    def __init__(self, kind, **options):
        super().__init__()
        self.layer = KINDS[kind](
            3, 4, **options, **{"nonlinearity": kind} if kind == "relu" else {}
        )

    def forward(self, x):
        _, first = self.layer(x.flip(0))
        outputs, last = self.layer(x, first)
        parts = outputs, *(last if isinstance(last, tuple) else [last])
        return torch.cat([part.flatten() for part in parts])


def results(model):
    torch.manual_seed(0)
    stacks = {
        n: torch.randn(3, *p.shape).double().requires_grad_() for n, p in model.named_parameters()
    }
    x = torch.randn(3, 5, 2, 3).double().requires_grad_()
    together = program.forward(model, stacks, {}, x, rules.RULES)
    alone = [functional_call(model, {n: s[i] for n, s in stacks.items()}, x[i]) for i in range(3)]
    weights = torch.randn_like(together)
    for output in together, torch.stack(alone):
        yield output, torch.autograd.grad((output * weights).sum(), [x, *stacks.values()])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(list(KINDS)), st.integers(1, 2), *[st.booleans()] * 3)
def test_values_and_gradients(kind, num_layers, bias, batch_first, bidirectional):
    options = {"bias": bias, "batch_first": batch_first, "bidirectional": bidirectional}
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(rules, "one_by_one")
        torch.testing.assert_close(
            *results(Reader(kind, num_layers=num_layers, **options).double())
        )


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("bias", [True, False])
def test_a_projection_is_left_to_torch(bias):
    torch.testing.assert_close(*results(Reader("lstm", proj_size=2, bias=bias).double()))
