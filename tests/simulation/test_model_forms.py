"""Models in the forms that people bring. Each must train as its plain twin does."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from flwr.serverapp.strategy import FedAdam
from safetensors.torch import load_file
from torch import Tensor, nn

from fedsim.errors import InputError
from tests.support import datasets, small_mlp

CLIPPED = {"privacy": {"level": "sample", "noise_multiplier": 0.0, "clip": 0.1}}
LEVELS = ("sample", "client", "local")


@dataclass
class Result:
    hidden: Tensor
    scores: Tensor


def returning(pack):
    class Packing(nn.Sequential):
        def forward(self, x):
            hidden = self[1](self[0](x))
            return pack(self, hidden, self[2](hidden))

    return lambda: Packing(*small_mlp())


class Mixed(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


EXACT = {
    "tuple": returning(lambda _, hidden, scores: (hidden, scores)),
    "dict": returning(lambda _, hidden, scores: {"aux": hidden[:, :3], "out": scores}),
    "dataclass": returning(lambda _, hidden, scores: Result(hidden, scores)),
    "object": returning(lambda _, hidden, scores: SimpleNamespace(logits=scores, loss=None)),
    "more while it trains": returning(
        lambda model, hidden, scores: (
            namedtuple("Both", "logits aux")(scores, hidden) if model.training else scores
        )
    ),
    "squeezed": returning(lambda _, hidden, scores: scores.squeeze()),
}


@pytest.fixture
def weights(quick):
    def run(make, settings, out):
        settings = {"rounds": 2, "client.optimizer.lr": 0.3, "data.test_fraction": 0} | settings
        found = quick(
            {"client.batch_size": 12} | settings, model=make, out=out, test=datasets([5])[0]
        )
        assert not found.rounds["failed"].any()
        return {n.removeprefix("_orig_mod."): t for n, t in found.state_dict().items()}

    return run


@pytest.mark.parametrize("privacy", [{}, CLIPPED], ids=["plain", "clipped"])
@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_any_output_trains_as_a_tensor_does(weights, engine, privacy):
    settings = {"engine": engine} | privacy
    expected = weights(small_mlp, settings, "twin")
    for name, make in EXACT.items():
        torch.testing.assert_close(weights(make, settings, name), expected, msg=name)


@pytest.mark.parametrize("privacy", [{}, CLIPPED], ids=["plain", "clipped"])
def test_so_does_that_of_a_compiled_model(weights, privacy):
    found = weights(lambda: torch.compile(EXACT["dict"](), backend="eager"), privacy, "compiled")
    torch.testing.assert_close(found, weights(small_mlp, privacy, "twin"))


def test_a_dict_of_inputs_goes_by_keyword_to_a_model_that_names_its_keys(quick):
    class Named(nn.Sequential):
        def forward(self, features=None, scale=None):
            return super().forward(features * scale)

    plain = datasets([20, 12])
    named = [[{"features": x / 2, "scale": [2.0], "labels": y} for x, y in rows] for rows in plain]
    settings = {"data.test_fraction": 0}
    found = quick(settings, model=lambda: Named(*small_mlp()), clients=named, out="named")
    torch.testing.assert_close(found.state_dict(), quick(settings, clients=plain).state_dict())


@pytest.mark.parametrize("privacy", [{}, CLIPPED], ids=["plain", "clipped"])
@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_half_precision_moves_the_weights_as_float32_does_but_for_rounding(
    weights, engine, privacy
):
    settings = {"engine": engine} | privacy
    start = weights(small_mlp, settings | {"client.optimizer.lr": 1e-12}, "start")
    expected = weights(small_mlp, settings, "twin")
    for name, make in {
        "autocast": lambda: Mixed(*small_mlp()),
        "bfloat16": lambda: small_mlp().bfloat16(),
        "float16": lambda: small_mlp().half(),
    }.items():
        found = weights(make, settings, name)
        for key in expected:
            assert found[key].dtype == torch.float32
            gap, move = (found[key] - expected[key]).norm(), (expected[key] - start[key]).norm()
            assert gap < 0.03 * move + 4e-3 * start[key].norm() * (name != "autocast"), (name, key)


@pytest.mark.parametrize("privacy", [{}, CLIPPED], ids=["plain", "clipped"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_frozen_half_backbone_stays_half_and_its_buffers_pass_through_messages(
    quick, dtype, privacy
):
    def make(dtype=dtype):
        model = small_mlp()
        model[0].requires_grad_(False).register_buffer("table", torch.rand(3))
        model[0].to(dtype)
        return model

    strategy = {"strategy": lambda: FedAdam(eta=0.01, tau=0.1)}
    found = quick(privacy, model=make, **strategy)
    twin = quick(privacy, model=lambda: make().float(), out="twin", **strategy)
    assert [t.dtype for t in found.state_dict().values()] == [dtype] * 3 + [torch.float32] * 2
    torch.testing.assert_close(
        found.state_dict(), twin.state_dict(), atol=2e-3, rtol=0, check_dtype=False
    )


def normalised():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_torchscript_trains_as_its_eager_twin_and_privacy_refuses_it(weights, engine):
    def traced_inside():
        model = small_mlp()
        model[0] = torch.jit.trace(model[0], torch.zeros(2, 6))
        return model

    settings = {"engine": engine, "client.batch_size": 30}
    found = weights(traced_inside, settings, "traced")
    torch.testing.assert_close(found, weights(small_mlp, settings, "untraced"))
    found = weights(lambda: torch.jit.script(normalised()), settings, "scripted")
    torch.testing.assert_close(found, weights(normalised, settings, "eager"))
    with pytest.raises(InputError, match="TorchScript"):
        weights(traced_inside, CLIPPED, "private")


@pytest.mark.parametrize(
    ("pack", "fault"),
    [
        (lambda _, hidden, scores: scores / hidden.std(dim=0).mean(), "gives NaN or infinity"),
        (lambda _, hidden, scores: scores.squeeze().log_softmax(dim=1), "raises IndexError"),
    ],
)
@pytest.mark.filterwarnings("ignore:std")
def test_a_model_that_fails_on_one_row_is_told_so_at_the_sample_level(quick, pack, fault):
    with pytest.raises(InputError, match=f"on a batch of one this model {fault}"):
        quick(CLIPPED, model=returning(pack))


def running_mean(model, hidden, scores):
    if model.training:
        model.mean = 0.99 * getattr(model, "mean", 0) + 0.01 * scores.detach().mean()
    return scores - getattr(model, "mean", 0)


def first_batch_scale(model, hidden, scores):
    return scores / vars(model).setdefault("scale", hidden.detach().abs().max())


def warming_up(model, hidden, scores):
    model.calls = getattr(model, "calls", 0) + 1
    return scores * min(1, model.calls / 100)


@pytest.mark.parametrize("pack", [running_mean, first_batch_scale, warming_up])
@pytest.mark.parametrize("level", LEVELS)
def test_privacy_refuses_state_in_plain_attributes(quick, pack, level):
    with pytest.raises(InputError, match="a forward pass changes what later ones give"):
        quick({"privacy": {"level": level, "noise_multiplier": 1.0}}, model=returning(pack))


def test_but_not_one_that_is_only_kept_to_be_looked_at(weights):
    def keeping(model, hidden, scores):
        model.last_size = hidden.shape
        return scores

    found = weights(returning(keeping), CLIPPED, "keeping")
    torch.testing.assert_close(found, weights(small_mlp, CLIPPED, "twin"))


def on_a_backbone():
    model = small_mlp()
    model[0].requires_grad_(False)
    return model


def test_the_saved_model_is_whole_unless_the_frozen_part_is_left_out(quick):
    whole = quick(model=on_a_backbone, out="whole")
    state = load_file(whole.path / "model.safetensors")
    assert state.keys() == on_a_backbone().state_dict().keys()

    quick({"rounds": 3}, model=on_a_backbone)
    lean = quick({"save_frozen": False}, model=on_a_backbone, resume=True)
    assert not (lean.path / "model.safetensors").exists()
    assert load_file(lean.path / "trained.safetensors").keys() == {"2.weight", "2.bias"}
    torch.testing.assert_close(dict(lean.model(on_a_backbone).state_dict()), state)

    def other():
        torch.manual_seed(5)
        return on_a_backbone()

    with pytest.raises(InputError, match="not those that the run trained on"):
        lean.model(other)
