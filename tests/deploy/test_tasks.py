"""Further tasks and text of any length, at sites as in a simulation."""

import pytest
import torch

from tests.deploy.post import experiment

CODE = """
import torch
from torch import nn
from torch.utils.data import TensorDataset

def masks():
    return [TensorDataset(x, (x[:, 0] > 0).long()) for x in torch.randn(3, 20, 1, 4, 4)]

def tags():
    return [TensorDataset(x, (x > 0).float()) for x in torch.randn(3, 20, 4)]

def texts():
    def text(length):
        ids = torch.randint(9, [length])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids % 3}
    return [[text(2 + n % 5) for n in range(20)] for _ in range(3)]

def for_masks():
    return nn.Conv2d(1, 2, 1)

def for_tags():
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
    model[0].register_buffer("table", torch.rand(3))
    model[0].bfloat16()
    return model

class for_texts(nn.Embedding):
    def __init__(self):
        super().__init__(9, 3)

    def forward(self, input_ids, attention_mask):
        return {"logits": super().forward(input_ids)}
"""


@pytest.mark.parametrize(
    ("rows", "metric"), [("masks", "iou"), ("tags", "micro_f1"), ("texts", "perplexity")]
)
def test_the_model_and_the_scores_are_the_simulations(rows, metric, post, simulate, tmp_path):
    (code := tmp_path / "code.py").write_text(CODE)
    settings = {"data": {"source": f"{code}:{rows}"}, "model": f"{code}:for_{rows}"}
    deployed, simulated = post(settings).deploy(), simulate(experiment(settings))
    torch.testing.assert_close(deployed.state_dict(), simulated.state_dict(), atol=1e-3, rtol=0)
    key = f"test_{metric}"
    assert deployed.summary[key] == pytest.approx(simulated.summary[key], rel=1e-3)
