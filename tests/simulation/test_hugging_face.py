"""Models of transformers and PEFT as they come, against their own losses. Nothing is downloaded."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import fedsim
from fedsim.errors import InputError
from fedsim.results.prediction import predictions
from fedsim.simulation.scoring import evaluate

peft = pytest.importorskip("peft", reason="needs the extra called lora")
transformers = pytest.importorskip("transformers")

WORDS, PAD = 30, 1
GPT = {"vocab_size": WORDS, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16}
GPT |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "initializer_range": 0.5}
GPT |= {"pad_token_id": PAD, "bos_token_id": 2, "eos_token_id": 2}
BERT = {"vocab_size": WORDS, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT |= {"intermediate_size": 8, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
BERT |= {"pad_token_id": PAD}


def gpt():
    torch.manual_seed(1)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT))


def with_lora(base=gpt):
    settings = {"task_type": "CAUSAL_LM", "init_lora_weights": False, "fan_in_fan_out": True}
    return peft.get_peft_model(base(), peft.LoraConfig(r=2, **settings))


def with_prompt():
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(gpt(), settings)


def last_token_classifier():
    torch.manual_seed(1)
    return transformers.GPT2ForSequenceClassification(transformers.GPT2Config(**GPT, num_labels=3))


def tagger():
    torch.manual_seed(1)
    return transformers.BertForTokenClassification(transformers.BertConfig(**BERT, num_labels=3))


def translator():
    torch.manual_seed(1)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=WORDS, dropout_rate=0.0, decoder_start_token_id=PAD, pad_token_id=PAD, **sizes
    )
    return transformers.T5ForConditionalGeneration(config)


CASES = {
    "causal, with LoRA": (with_lora, lambda ids: ids),
    "causal, with a trained prompt": (with_prompt, lambda ids: ids),
    "a class from the last token": (last_token_classifier, lambda ids: sum(ids) % 3),
    "a class for each token": (tagger, lambda ids: [each % 3 for each in ids]),
    "encoder and decoder": (translator, lambda ids: ids[::2]),
}


def texts(count, label=lambda ids: ids):
    each = (torch.randint(2, WORDS, [int(n)]).tolist() for n in torch.randint(2, 9, [count]))
    return [{"input_ids": t, "attention_mask": [1] * len(t), "labels": label(t)} for t in each]


def collated(items):
    def column(key, padding):
        values = [torch.tensor(item[key]) for item in items]
        return pad_sequence(values, True, padding) if values[0].ndim else torch.stack(values)

    paddings = {"input_ids": PAD, "attention_mask": 0, "labels": -100}
    return {key: column(key, padding) for key, padding in paddings.items()}


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def gradient_of(model, items):
    moving = [parameter for parameter in model.parameters() if parameter.requires_grad]
    loss = model(**collated(items)).loss
    return loss.item(), flat(torch.autograd.grad(loss, moving, materialize_grads=True))


def moved(run, make):
    pairs = zip(make().parameters(), run.model(make).parameters(), strict=True)
    return flat(start - end for start, end in pairs if start.requires_grad)


ONE_STEP = {"rounds": 1, "client.batch_size": 8, "client.optimizer.lr": 1.0}


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_the_step_are_the_models_own(quick, case, engine):
    make, label = CASES[case]
    *clients, test = (texts(6, label) for _ in range(3))
    run = quick(ONE_STEP | {"engine": engine}, model=make, clients=clients, test=test)
    losses, gradients = zip(*(gradient_of(make(), items) for items in clients), strict=True)
    assert run.summary["train_loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    torch.testing.assert_close(moved(run, make), sum(gradients) / 2, atol=1e-5, rtol=1e-3)
    loss = run.model(make)(**collated(test)).loss
    assert run.summary["test_loss"] == pytest.approx(loss.item(), rel=1e-5)
    if make is not last_token_classifier:
        assert run.summary["test_perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)


def of_one_length(items):
    batch = collated([*items, {key: [2] * 8 for key in items[0]}])
    return [{key: batch[key][row] for key in batch} for row in range(len(items))]


@pytest.mark.parametrize(("form", "engine"), [(list, "loop"), (of_one_length, "batched")])
def test_the_sample_level_clips_each_texts_own_gradient(quick, form, engine):
    *clients, test = (texts(6) for _ in range(3))
    privacy = {"privacy": {"level": "sample", "noise_multiplier": 0.0, "clip": 0.01}}
    run = quick(ONE_STEP | privacy, model=with_lora, clients=[*map(form, clients)], test=form(test))
    model = with_lora()
    gradients = [gradient_of(model, [item])[1] for items in clients for item in items]
    expected = sum(0.01 * gradient / gradient.norm() for gradient in gradients) / 12
    torch.testing.assert_close(moved(run, with_lora), expected, atol=1e-6, rtol=1e-3)
    assert run.summary["engine"] == engine


def test_only_the_adapter_is_saved_and_peft_loads_it(quick, tmp_path):
    run = quick({"rounds": 2}, model=with_lora, clients=[texts(20), texts(20)])
    names = {name for name, p in with_lora().named_parameters() if p.requires_grad}
    assert load_file(run.path / "trained.safetensors").keys() == names
    assert not (run.path / "model.safetensors").exists()
    batch = collated(texts(4))
    loaded = peft.PeftModel.from_pretrained(gpt(), run.path / "adapter")
    torch.testing.assert_close(loaded(**batch).logits, run.model(with_lora)(**batch).logits)
    assert not loaded(**batch).logits.allclose(with_lora()(**batch).logits, atol=1e-3)

    np.savez(tmp_path / "new.npz", **batch)
    (tmp_path / "net.py").write_text(f"from {__name__} import with_lora\n")
    run.settings["model"]["name"] = f"{tmp_path / 'net.py'}:with_lora"
    ((_, *rows),) = predictions(run, tmp_path / "new.npz", None, run_code=True)
    best = loaded(**batch).logits.argmax(dim=2).tolist()
    assert [cell for _, cell in rows] == [str(row).replace(" ", "") for row in best]


def test_an_encoder_decoder_predicts_by_generating(quick, tmp_path, caplog):
    clients = [texts(6, lambda ids: ids[::2]) for _ in range(2)]
    run = quick({"rounds": 1}, model=translator, clients=clients)
    model, batch = run.model(translator), collated(clients[0])
    np.savez(tmp_path / "new.npz", **{key: batch[key] for key in ("input_ids", "attention_mask")})
    expected = []
    for item in clients[0]:  # greedily, with no padding
        written, ids = [PAD], torch.tensor([item["input_ids"]])
        while len(written) <= 4 and model.config.eos_token_id not in written[1:]:
            scores = model(input_ids=ids, decoder_input_ids=torch.tensor([written])).logits
            written.append(int(scores[0, -1].argmax()))
        expected.append(written[1:])
    (tmp_path / "net.py").write_text(f"from {__name__} import translator\n")
    run.settings["model"]["name"] = f"{tmp_path / 'net.py'}:translator"
    ((_, *rows),) = predictions(run, tmp_path / "new.npz", None, True, max_tokens=4)
    assert [json.loads(cell) for _, cell in rows] == expected
    assert ("--max-tokens" in caplog.text) == any(PAD not in row for row in expected)
    np.savez(tmp_path / "new.npz", **batch)
    found = evaluate(run, str(tmp_path / "new.npz"), None, None, run_code=True)
    assert found["metrics"]["loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-5)


def test_no_arm_checkpoint_or_message_holds_the_base_or_its_mask(tmp_path, monkeypatch, no_report):
    def make():
        sizes = {"hidden_size": 8, "num_layers": 1, "num_heads": 2, "max_position_embeddings": 600}
        config = transformers.GPTNeoConfig(attention_types=[[["global"], 1]], **sizes)
        settings = peft.LoraConfig(r=2, task_type="CAUSAL_LM")
        return peft.get_peft_model(transformers.GPTNeoForCausalLM(config), settings)

    monkeypatch.setattr("fedsim.comparison.api.write_outputs", lambda comparison: None)
    privacy = {"level": "client", "noise_multiplier": 1.0, "clip": 0.1}
    experiment = fedsim.Experiment(rounds=1, device="cpu", privacy=privacy)
    given = {"model": make, "clients": [texts(4), texts(4)], "test": texts(2)}
    arms = fedsim.compare(experiment, seeds=1, verbose=False, out=tmp_path / "arms", **given)
    assert max(file.stat().st_size for file in tmp_path.rglob("*.safetensors")) < 20_000
    for run in (by_seed[0] for by_seed in arms.runs.values()):
        assert 0 < run.rounds["bytes_up"][0] <= 2 * 4 * run.summary["trainable_parameters"]


def test_a_callback_can_still_generate_and_a_base_in_bfloat16_trains(quick):
    def make():
        return with_lora(lambda: gpt().bfloat16())

    written = []

    def write(round):
        prompt = torch.tensor([[5, 6]])
        written.append(round.learner.model.generate(input_ids=prompt, max_new_tokens=1))

    *clients, test = (texts(6) for _ in range(3))
    run = quick(ONE_STEP, model=make, clients=clients, test=test, on_round=write)
    assert [each.shape for each in written] == [(1, 3)]
    own = run.model(make)(**collated(test)).loss.item()
    assert run.summary["test_loss"] == pytest.approx(own, rel=1e-2)


def test_a_subclass_that_takes_x_and_gives_a_tensor_is_called_and_saved_as_any_module(quick):
    class Own(transformers.GPT2ForSequenceClassification):
        def forward(self, x):
            return super().forward(**x).logits

    def make():
        model = Own(transformers.GPT2Config(**GPT, num_labels=3))
        model.transformer.requires_grad_(False)
        return model

    run = quick({"rounds": 1}, model=make, clients=[texts(20, lambda ids: sum(ids) % 3)])
    assert load_file(run.path / "model.safetensors").keys() == make().state_dict().keys()


def test_labels_that_are_shifted_twice_or_never_do_not_pass_in_silence(quick, caplog):
    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = gpt()

        def forward(self, x):
            return self.inner(**x).logits

    with pytest.raises(InputError, match="already the next tokens"):
        quick(model=gpt, clients=[texts(20, lambda ids: [*ids[1:], -100])])
    quick({"rounds": 1}, model=Wrapped, clients=[texts(20)])
    assert "learns to copy" in caplog.text


def test_a_data_set_of_hugging_faces_is_padded_for_each_batch(quick):
    datasets = pytest.importorskip("datasets")
    widths, items = set(), texts(30)

    class Watched(nn.Embedding):
        def forward(self, input_ids, attention_mask):
            widths.add((input_ids.shape[1], int(attention_mask.sum(dim=1).max())))
            return super().forward(input_ids)

    given = {"model": lambda: Watched(WORDS, WORDS), "clients": [datasets.Dataset.from_list(items)]}
    run = quick({"rounds": 1, "client.batch_size": 2}, **given)
    assert len({width for width, longest in widths if width == longest}) > 2
    assert run.summary["input_shape"] == {"input_ids": [-1], "attention_mask": [-1]}
    same = quick({"rounds": 1, "client.batch_size": 2}, out="list", **given | {"clients": [items]})
    torch.testing.assert_close(run.state_dict(), same.state_dict())


@pytest.mark.parametrize("case", ["causal, with LoRA", "encoder and decoder"])
def test_for_a_gpu_the_ids_of_texts_of_any_length_are_checked_on_the_host(
    quick, monkeypatch, caplog, case
):
    monkeypatch.setattr("fedsim.data.token_ids.needs_checks", lambda model, x: True)
    make, label = CASES[case]
    *clients, test = (texts(6, label) for _ in range(3))
    clients[1][4] = clients[1][4] | {"input_ids": [*clients[1][4]["input_ids"][:-1], WORDS]}
    run = quick(ONE_STEP | {"engine": "loop"}, model=make, clients=clients, test=test)
    assert run.summary["failed_clients"] == 1
    assert f"has the index {WORDS}, but the model's embedding takes 0 to {WORDS - 1}" in caplog.text
