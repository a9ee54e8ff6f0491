import copy
import dataclasses
import math

import numpy as np
import pytest
import torch
from torch import nn

from fedsim import Learner
from fedsim.optim import AdamConfig, LambConfig, SGDConfig
from tests.support import CRITERION, small_mlp

MODE = AdamConfig.DecayMode
UNCLIPPED = {"max_norm_clip": math.inf}


def trained(model, make_optimizer, steps=100, clip=None):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    optimizer = make_optimizer(model)
    for _ in range(steps):
        optimizer.zero_grad()
        x = torch.randn(8, 6, generator=generator, dtype=torch.float64)
        (model(x) - x[:, :3]).square().mean().backward()
        if clip:
            scale = min(1, clip / nn.utils.get_total_norm([p.grad for p in model.parameters()]))
            for parameter in model.parameters():
                parameter.grad *= scale
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    ("config", "kind", "settings", "clip"),
    [
        (SGDConfig(), torch.optim.SGD, {"lr": 0.001}, None),
        (
            SGDConfig(0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
            torch.optim.SGD,
            {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01},
            None,
        ),
        (AdamConfig(**UNCLIPPED), torch.optim.Adam, {}, None),
        (AdamConfig(max_norm_clip=0.2), torch.optim.Adam, {}, 0.2),
        (
            AdamConfig(0.01, alpha=0.8, beta=0.9, lambda_coef=0.1, epsilon=1e-3, **UNCLIPPED),
            torch.optim.AdamW,
            {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1, "eps": 1e-3},
            None,
        ),
    ],
)
def test_a_hundred_steps_equal_torchs(config, kind, settings, clip):
    model = small_mlp().double()
    expected = trained(model, lambda m: kind(m.parameters(), **settings), clip=clip)
    torch.testing.assert_close(trained(model, config.build), expected, atol=1e-12, rtol=0)


def test_groups_equal_torchs():
    groups = [{"params": ["0.weight"], "beta": 0.5}, {"params": ["2"], "lr": 0.03}]

    def theirs(model):
        return torch.optim.Adam(
            [
                {"params": [model[0].weight], "betas": (0.9, 0.5)},
                {"params": [model[0].bias]},
                {"params": model[2].parameters(), "lr": 0.03},
            ]
        )

    model, ours = small_mlp().double(), AdamConfig(params=groups, **UNCLIPPED).build
    torch.testing.assert_close(trained(model, ours), trained(model, theirs), atol=1e-12, rtol=0)


def stepped(config, weight, *gradients):
    model = nn.ParameterList([torch.tensor(weight, dtype=torch.float64)])
    optimizer = config.build(model)
    for gradient in gradients:
        model[0].grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
        assert model[0].grad.tolist() == gradient
    return model[0].tolist()


# A first step with bias correction moves each weight by lr against its gradient's sign.
@pytest.mark.parametrize(
    ("mode", "expected"),
    [(MODE.BEFORE_WEIGHT_UPDATE, 2 * 0.95 - 0.1), (MODE.AFTER_WEIGHT_UPDATE, (2 - 0.1) * 0.95)],
)
def test_both_decay_modes_by_hand(mode, expected):
    config = AdamConfig(0.1, lambda_coef=0.5, epsilon=1e-30, weight_decay_mode=mode)
    assert stepped(config, [2.0], [0.3]) == pytest.approx([expected], abs=1e-12)


@pytest.mark.parametrize(
    ("weight", "limits", "ratio"),
    [
        ([3.0, 4.0], {}, 5 / math.sqrt(2)),
        ([3.0, 4.0], {"ratio_max": 2}, 2),
        ([3.0, 4.0], {"ratio_min": 7}, 7),
        ([0.0, 0.0], {}, 1),
    ],
)
def test_lambs_ratio_by_hand(weight, limits, ratio):
    config = LambConfig(0.1, epsilon=1e-30, do_bias_correction=True, **limits)
    expected = [weight[0] - 0.1 * ratio, weight[1] + 0.1 * ratio]
    assert stepped(config, weight, [0.3, -0.1]) == pytest.approx(expected, abs=1e-12)


def test_two_default_lamb_steps_in_numpy():
    gradients, w, m, v = [[3.0, -4.0], [0.1, 0.2]], np.array([1.0, 2.0]), 0, 0
    for g in np.array([[0.6, -0.8], [0.1, 0.2]]):  # the first is clipped to norm 1
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        step = m / (np.sqrt(v) + 1e-6) + 0.2 * w
        w = w - 0.001 * np.linalg.norm(w) / np.linalg.norm(step) * step
    assert stepped(LambConfig(lambda_coef=0.2), [1.0, 2.0], *gradients) == pytest.approx(w, 1e-12)


def test_a_configuration_shows_itself_and_cannot_change():
    names = ["0.weight"]
    config = LambConfig(params=[{"params": names, "beta": 0.5}])
    names.append("2.weight")
    assert (config.name, config.params[0]["params"]) == ("lamb", ("0.weight",))
    assert config.defaults == {
        **{"lr": 0.001, "alpha": 0.9, "beta": 0.999, "lambda_coef": 0, "epsilon": 1e-6},
        **{"ratio_min": -math.inf, "ratio_max": math.inf, "max_norm_clip": 1},
        "do_bias_correction": False,
    }
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.lr = 1
    with pytest.raises(TypeError):
        config.params[0]["beta"] = 0.1


@pytest.mark.parametrize("config", [SGDConfig(), AdamConfig(), LambConfig()])
def test_a_configuration_promises_no_more_than_the_manual(config):
    public = {name for name in dir(config) if name[0] != "_"} - {"DecayMode", "effective_steps"}
    assert public == {"name", "defaults", "build", "params", *config.defaults}


def group(*names, **settings):
    return {"params": list(names), **settings}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr should be"),
        ({"lr": "0.1"}, "lr should be"),
        ({"beta": math.nan}, "beta should be"),
        ({"max_norm_clip": 0}, "max_norm_clip should be"),
        ({"weight_decay_mode": "during"}, "before_weight_update"),
        ({"params": [group("0.weight", lr=-1)]}, "lr should be"),
        ({"params": [group("0.weight", betta=0.5)]}, "Did you mean 'beta'"),
        ({"params": [group("0.weight", max_norm_clip=2)]}, "bounds all gradients"),
        ({"params": [group("0.wieght")]}, "matches no parameter. Did you mean '0.weight'"),
        ({"params": [group("0.weight"), group("0.weight")]}, "two groups"),
        ({"params": [group("0.weight"), group("0")]}, "two groups"),
        ({"params": [{"lr": 0.1}]}, "a group looks like"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        AdamConfig(**options).build(small_mlp())


@pytest.mark.parametrize("config", [AdamConfig(0.1), LambConfig(0.1)])
def test_its_state_survives_a_checkpoint(config, tmp_path):
    batch = torch.randn(8, 6), torch.randint(3, (8,))
    models = small_mlp(), small_mlp()
    first, second = (Learner(m, CRITERION, None, "cpu", config.build(m)) for m in models)
    first.fit_batch(batch)
    first.save_checkpoint(tmp_path / "state.pt")
    second.load_checkpoint(tmp_path / "state.pt")
    for learner in (first, second):
        learner.fit_batch(batch)
    assert first.get_param_tensor().equal(second.get_param_tensor())
