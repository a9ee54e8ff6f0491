"""experiments/lora, for one short round on the real pretrained encoder."""

import os
from pathlib import Path

import pytest
import torch

import fedsim

FOLDER = Path(__file__).parents[2] / "experiments" / "lora"


@pytest.mark.parametrize("name", ["plain", "private"])
def test_only_the_adapters_and_the_head_move(name, tmp_path, no_report):
    if os.environ.get("FEDSIM_TEST_DOWNLOADS") != "1":
        pytest.skip("downloads a model from the Hugging Face Hub: set FEDSIM_TEST_DOWNLOADS=1")
    pytest.importorskip("peft", reason="needs the extra called lora")
    from transformers import AutoModel

    small = {"rounds": 1, "client.steps": 2, "client.batch_size": 4, "data.test_fraction": 0.01}
    experiment = fedsim.Experiment.load(FOLDER / f"{name}.toml", small | {"device": "cpu"})
    run = fedsim.simulate(experiment, out=tmp_path / "run", verbose=False)
    assert run.rounds[["clients", "failed"]].values.tolist() == [[4, 0]]
    assert run.summary["epsilon"] == (None if name == "plain" else pytest.approx(8, rel=0.05))
    assert run.summary["trainable_parameters"] == 6 * 2 * (2 * 384 * 4) + (384 + 1) * 4
    assert (run.path / "checkpoint" / "state.safetensors").stat().st_size < 1e6

    model = run.model(run_code=True)
    pretrained = AutoModel.from_pretrained(model.encoder.name_or_path).state_dict()
    for key, value in model.encoder.state_dict().items():
        if "lora_" in key:
            assert value.any(), key  # half of them start at zero
        else:
            assert value.equal(pretrained[key.replace(".base_layer", "")]), key

    ids = torch.tensor([[101, 5436, 1996, 3275, 102, 0, 0]])
    unpadded = model.head(model.encoder(ids[:, :5]).last_hidden_state.mean(dim=1))
    padded = model({"input_ids": ids, "attention_mask": (ids > 0).long()})
    torch.testing.assert_close(padded, unpadded, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["plain", "private"])
def test_the_language_models_loss_is_its_own_and_peft_loads_its_adapter(name, tmp_path, no_report):
    if os.environ.get("FEDSIM_TEST_DOWNLOADS") != "1":
        pytest.skip("downloads a model from the Hugging Face Hub: set FEDSIM_TEST_DOWNLOADS=1")
    peft = pytest.importorskip("peft", reason="needs the extra called lora")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained(pretrained := "distilbert/distilgpt2")
    tokenize.pad_token = tokenize.eos_token
    lines = ["Return the mean of an array.", "Draw a line.", "Fit the model to the training data."]
    texts = [{**text, "labels": text["input_ids"]} for text in map(tokenize, lines)]
    small = {"rounds": 1, "server.clients_per_round": 2, "device": "cpu"}
    experiment = fedsim.Experiment.load(FOLDER / f"language_{name}.toml", small)
    given = {"clients": [texts[:2], texts[1:]], "test": texts}
    run = fedsim.simulate(experiment, out=tmp_path / "run", verbose=False, **given)
    assert sum(file.stat().st_size for file in run.path.rglob("*")) < 2e6

    base = AutoModelForCausalLM.from_pretrained(pretrained)
    model = peft.PeftModel.from_pretrained(base, run.path / "adapter")
    batch = tokenize(lines, padding=True, return_tensors="pt")
    loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
    assert run.summary["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
