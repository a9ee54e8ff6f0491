import pytest
import torch

import fedsim
from fedsim.errors import InputError
from fedsim.preparation.data import load_federation
from fedsim.preparation.objects import Objects

CODE = """
import torch
from torch.utils.data import TensorDataset

def rows(count):
    return TensorDataset(torch.randn(count, 2), torch.arange(count) % 2)

def extra():
    return rows(7)

def make():
    return {result}
"""


@pytest.fixture
def load(tmp_path):
    def load(result, settings="", seed=0):
        (tmp_path / "own.py").write_text(CODE.format(result=result))
        file = tmp_path / "experiment.toml"
        file.write_text(f'[data]\nsource = "own.py:make"\n{settings}')
        data = fedsim.Experiment.load(file).data
        return load_federation(data, Objects(), seed, torch.device("cpu"))[0]

    return load


@pytest.mark.parametrize(
    ("result", "clients", "train", "test"),
    [
        ("rows(50)", 10, 40, 10),
        ("list(rows(50))", 10, 40, 10),
        ("[rows(10), rows(20)]", 2, 24, 6),
        ("{'a': rows(10), 'b': rows(20)}", 2, 24, 6),
        ("rows(50), rows(5)", 10, 50, 5),
        ("[rows(10), rows(20)], rows(5)", 2, 30, 5),
        ("{'train': {'a': rows(10)}, 'test': rows(5)}", 1, 10, 5),
    ],
)
def test_what_a_function_may_return(load, result, clients, train, test):
    federation = load(result)
    assert federation.train.num_clients == clients
    assert len(federation.train.rows) + len(federation.test.rows) == train + test
    assert len(federation.test.rows) == (
        test if federation.separate else pytest.approx(test, abs=3)
    )


def test_separate_sets_are_functions_too_and_the_run_says_what_it_read(load, caplog):
    caplog.set_level("INFO")
    load("[rows(10)]", 'test = "own.py:extra"\nvalidation = "own.py:extra"')
    said = "10 rows of 1 client, 7 for validation, 7 for testing; inputs 2 float32; 2 classes."
    assert said in caplog.text


def test_its_draws_follow_the_seed(load):
    first, again, other = (load("rows(50)", seed=seed).train.examples.x for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


@pytest.mark.parametrize(
    ("result", "settings", "message"),
    [
        ("None", "", "returned None"),
        ("1 / 0", "", r"ZeroDivisionError.*own\.py, line 12"),
        ("rows(5), rows(5), rows(5)", "", "tuple of 3"),
        ("rows(5).tensors", "", "is a Tensor, not a data set"),
        ("{'train': rows(5), 'val': rows(5)}", "", "'val'"),
        ("rows(50), rows(5)", 'test = "own.py:extra"', "has a test set already"),
        ("rows(50)", 'test = "test.npz"', "must be one too"),
    ],
)
def test_what_it_may_not(load, result, settings, message):
    with pytest.raises(InputError, match=message):
        load(result, settings)
