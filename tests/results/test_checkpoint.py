"""A run's checkpoint: damage never replaces a good model, and format 1 migrates."""

import io
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fedsim
from fedsim.callbacks import EarlyStopping
from fedsim.deploy.site import kept_state
from fedsim.errors import InputError
from fedsim.results.checkpoint import load_checkpoint
from fedsim.results.folder import CHECKPOINT
from tests.support import datasets, small_mlp

FORMAT_1 = Path(__file__).parents[1] / "released" / "format_1"


@pytest.fixture
def simulate(tmp_path, no_report):
    """With something in every part of the checkpoint."""
    experiment = fedsim.Experiment(
        rounds=2,
        device="cpu",
        engine="loop",
        client={"method": "FedPer"},
        server={"strategy": {"name": "FedAvgM", "server_momentum": 0.9}},
        privacy={"level": "local", "noise_multiplier": 5.0},
    )
    return lambda **arguments: fedsim.simulate(
        experiment,
        model=small_mlp,
        clients=datasets([10, 12]),
        callbacks=[EarlyStopping("epsilon", mode="min")],
        out=tmp_path,
        verbose=False,
        **arguments,
    )


def zeroed(content, at, count=16):
    return content[:at] + bytes(len(content[at : at + count])) + content[at + count :]


def test_a_zeroed_or_shortened_checkpoint_is_named_and_nothing_is_overwritten(simulate):
    def contents():
        return {path: path.read_bytes() for path in run.path.rglob("*.*") if path.name != ".lock"}

    run = simulate()
    file, model = run.path / CHECKPOINT, run.state_dict()
    good = file.read_bytes()
    for content in {zeroed(good, at) for at in range(0, len(good), 16)} - {good}:
        file.write_bytes(content)
        with pytest.raises(InputError, match=r"state\.safetensors is damaged"):
            load_checkpoint(file)
    weights = good.index(model["0.weight"].numpy().tobytes())
    for content in (zeroed(good, weights), bytes(len(good)), good[:-1], b""):
        file.write_bytes(content)
        before = contents()
        with pytest.raises(InputError, match=r"state\.safetensors is damaged"):
            simulate(resume=True)
        assert contents() == before
    file.write_bytes(good)
    torch.testing.assert_close(simulate(resume=True).state_dict(), model, rtol=0, atol=0)


def test_a_state_dict_has_the_models_order_and_names_a_damaged_file(simulate):
    run = simulate()
    assert list(run.state_dict()) == list(run.state_dict(1)) == list(small_mlp().state_dict())
    for name in ("clients.safetensors", "model.safetensors"):
        content = (run.path / name).read_bytes()
        (run.path / name).write_bytes(zeroed(content, len(content) - 8))
        with pytest.raises(InputError, match=f"{name} is damaged"):
            run.state_dict(1)


@pytest.mark.parametrize("name", ["finished", "server-adam", "client"])
def test_format_1_migrates_to_the_same_parts(name):
    file = FORMAT_1 / name / CHECKPOINT
    saved, tensors = load_checkpoint(file), safetensors.torch.load_file(file)
    assert " ".join(saved) == "identity progress tables server privacy clients callbacks"
    assert torch.equal(saved["server"]["parameters"], tensors["parameters"])
    assert saved["server"]["rounds_trained"].tolist() == tensors["rounds_trained"].tolist()
    assert list(saved["callbacks"]["callbacks"]) == ["KeepBest"] * (name == "server-adam")
    assert list(saved["clients"]["each"]) == [0, 1, 2] * (name == "finished")
    privacy = {"clip", "calibrated_for", "noise_multipliers", "steps"} if name == "client" else ()
    assert saved["privacy"].keys() == set(privacy)


def test_format_1_of_a_clients_packed_callbacks_migrates_in_a_run_and_at_a_site(tmp_path):
    state = {"is_stopping": False, "callbacks": {"Scheduler": {"milestones": Counter([2, 4])}}}
    torch.save(state, content := io.BytesIO())
    packed = torch.frombuffer(content.getbuffer(), dtype=torch.uint8)

    file = FORMAT_1 / "fedadam" / CHECKPOINT
    with safetensors.safe_open(file, "pt") as opened:
        metadata = opened.metadata()
    tensors = safetensors.torch.load_file(file) | {"clients/2/callbacks/state": packed}
    safetensors.torch.save_file(tensors, tmp_path / "run", metadata)
    assert load_checkpoint(tmp_path / "run")["clients"]["each"] == {2: {"callbacks": state}}

    site = tmp_path / "state-1.safetensors"
    safetensors.torch.save_file({"2/callbacks/state": packed}, site, {"format": "1"})
    assert kept_state.load(tmp_path, 1)["each"] == {2: {"callbacks": state}}
    safetensors.torch.save_file({"2/callbacks/state": packed[:99]}, site, {"format": "1"})
    with pytest.raises(InputError, match=r"state-1\.safetensors is damaged"):
        kept_state.load(tmp_path, 1)
