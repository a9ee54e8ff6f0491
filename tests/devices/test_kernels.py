"""torch's switches as a run sets them. They can be read without a card."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fedsim
from fedsim import kernels
from fedsim.clients.task import Recipe
from fedsim.errors import InputError
from fedsim.optim import SGDConfig
from fedsim.vmap import rules
from tests.support import CLASSES, client_data, datasets, make_engine, small_mlp

pytestmark = pytest.mark.usefixtures("no_report")

CUDA = torch.device("cuda")


def switches():
    return {
        "matmul TF32": torch.backends.cuda.matmul.allow_tf32,
        "convolution TF32": torch.backends.cudnn.allow_tf32,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
    }


@pytest.fixture
def as_on_cuda(monkeypatch):
    def using(choice, device):
        return kernels.using_kernels(choice, CUDA)

    monkeypatch.setattr("fedsim.preparation.clients.using_kernels", using)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")


def simulate(folder, settings, **objects):
    given = fedsim.Experiment(rounds=1, device="cpu").updated(settings)
    objects = {"model": small_mlp, "clients": datasets([8] * 4)} | objects
    return fedsim.simulate(given, out=folder, verbose=False, **objects)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, [False, False, True, False]), ({"kernels": "fastest"}, [True, True, False, True])],
)
def test_a_run_sets_them_and_puts_them_back(settings, expected, as_on_cuda, tmp_path):
    before, seen = switches(), []
    simulate(tmp_path, settings, on_round=lambda _: seen.append(switches()))
    assert [list(each.values()) for each in seen] == [expected]
    assert switches() == before


def test_a_run_on_a_cpu_leaves_them_alone(tmp_path):
    seen = []
    simulate(tmp_path, {"kernels": "fastest"}, on_round=lambda _: seen.append(switches()))
    assert seen == [switches()]


BY_OPERATION = """
import torch
from fedsim.kernels import float32_products
kinds = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
torch.backends.fp32_precision, kinds[2].fp32_precision = "tf32", "ieee"
with float32_products():
    print(*(kind.fp32_precision for kind in kinds), torch.backends.cudnn.allow_tf32)
print(*(kind.fp32_precision for kind in kinds))
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_a_precision_that_was_set_by_operation_is_overruled_and_put_back():
    printed = subprocess.check_output([sys.executable, "-c", BY_OPERATION], text=True)
    assert printed.splitlines() == ["ieee ieee ieee False", "tf32 tf32 ieee"]


class Products(TorchDispatchMode):
    """For each product or convolution inside a function of these names, whether TF32 was on."""

    def __init__(self, names):
        super().__init__()
        self.names, self.seen = names, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(word in func.__name__ for word in ("mm", "mv", "convolution")):
            frame, callers = sys._getframe(), set()
            while frame := frame.f_back:
                callers.add(frame.f_code.co_name)
            is_on = switches()["matmul TF32"] or switches()["convolution TF32"]
            self.seen.add((bool(callers & self.names), is_on))
        return func(*args, **(kwargs or {}))


def wide():
    return nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, CLASSES))


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize(
    ("level", "clipping"), [("sample", {"clip"}), ("client", {"norms", "weighted_sum"})]
)
def test_the_fastest_kernels_stay_away_from_a_clip(level, clipping, engine, as_on_cuda, tmp_path):
    privacy = {"level": level, "noise_multiplier": 1.0}
    with Products(clipping) as products:
        simulate(tmp_path, {"kernels": "fastest", "engine": engine, "privacy": privacy}, model=wide)
    assert products.seen >= {(True, False), (False, True)}
    assert (True, True) not in products.seen


def raising(x):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(("fault", "cause"), [(raising, "no such kernel"), (torch.sin, "float32")])
def test_the_trial_finds_a_fault_that_only_the_models_own_type_has(fault, cause, monkeypatch):
    def rule(lanes, x):
        return 2 * fault(x) if x.dtype == torch.float32 else NotImplemented

    monkeypatch.setitem(rules.RULES, torch.tanh, rule)
    recipe = Recipe(SGDConfig(0.1), batch_size=4)
    assert make_engine("batched", small_mlp().double(), client_data([8, 8]), recipe).may_pad
    with pytest.raises(InputError, match=cause):
        make_engine("batched", small_mlp(), client_data([8, 8], dtype=torch.float32), recipe)
