import pytest
import torch
from torch import nn

from fedsim.dpsgd.refusals import refuse_mixing
from fedsim.errors import InputError


class Centring(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(dim=0))


@pytest.mark.parametrize("odd", [torch.nan, torch.inf, 1e30])
def test_one_odd_row_decides_nothing_about_mixing(odd):
    """Such a row counts as zero in training. A refusal would give it away."""
    torch.manual_seed(0)
    x = torch.randn(4, 6)
    x[1] = odd
    refuse_mixing(nn.Linear(6, 3), x)
    with pytest.raises(InputError, match="rest of its batch"):
        refuse_mixing(Centring(6, 3), x)
