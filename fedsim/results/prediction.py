"""`fedsim predict`: a run's model on new rows, in the labels' own names or units."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.csv_text import as_text
from fedsim.data.federation import Target
from fedsim.errors import InputError, counted
from fedsim.evaluation import hugging_face
from fedsim.evaluation.calling import Convention, convention_of, eager
from fedsim.inputs import Inputs
from fedsim.randomness import seeded_globals, stream
from fedsim.results import inference
from fedsim.results.new_rows import read_inputs
from fedsim.results.run import Run
from fedsim.terminal import printable
from fedsim.user_code import describe_located

logger = logging.getLogger(__name__)

Rows = list[list[Any]]


def predictions(
    run: Run,
    data: Path,
    client: str | None,
    run_code: bool,
    ids: Sequence[str] = (),
    threshold: float | None = None,
    max_tokens: int | None = None,
) -> Iterator[Rows]:
    """Blocks of a table's rows, the first with its header."""
    target = inference.target_of(run)
    cutoff = inference.cutoff_for(threshold, target)
    model = inference.chosen_model(run, client, run_code)
    generates, unfinished = inference.writes_sequences(model), 0
    if max_tokens and not generates:
        raise InputError("--max-tokens: it applies only to an encoder-decoder. Leave it out.")
    for block, (places, x) in enumerate(read_inputs(run, data, ids)):
        x, draws = (
            inference.in_its_precision(model, x),
            stream(run.settings["seed"], "predict", block),
        )
        try:
            with torch.no_grad(), seeded_globals(draws, torch.device("cpu")):
                if generates:
                    sequences, cut = _generated(model, x, max_tokens)
                    found, unfinished = (
                        {"prediction": list(map(_json, sequences))},
                        unfinished + cut,
                    )
                else:
                    found = _predicted(_outputs(model, x, target, not block), target, cutoff)
        except Exception as error:
            raise InputError(
                f"The model fails on these inputs: {describe_located(error)}"
            ) from error
        if taken := places.keys() & found.keys():
            raise InputError(f"--id: the output has its own column {min(taken)!r}. Rename yours.")
        columns = {_cell(name): list(map(_cell, cells)) for name, cells in places.items()} | found
        yield [list(columns)] * (not block) + list(map(list, zip(*columns.values(), strict=True)))
    if unfinished:
        logger.warning(
            "%s reached the limit on length before an end token. --max-tokens raises it.",
            counted(unfinished, "sequence"),
        )


def _outputs(model: nn.Module, x: Inputs, target: Target, is_first: bool) -> Tensor:
    if is_first:
        inference.adapt_to(model, x, None, target)
    return model(convention_of(model).padded(x)).double()


def _generated(model: Any, x: Inputs, max_tokens: int | None) -> tuple[list[list[int]], int]:
    """By its own generation settings, up to the end token. Also how many rows have none."""
    base = hugging_face.transformer_in(eager(model))
    x = Convention(**hugging_face.call_settings(base)).padded(x)
    named = x if isinstance(x, dict) else {base.main_input_name: x}
    named = {key: t.to(base.dtype) if t.is_floating_point() else t for key, t in named.items()}
    limit = {"max_new_tokens": max_tokens} if max_tokens else {}
    rows = model.generate(**named, **limit, num_return_sequences=1, return_dict_in_generate=False)
    settings, sequences, unfinished = base.generation_config, [], 0
    ends = settings.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    start = settings.decoder_start_token_id
    for row in rows.tolist():
        row = row[row[:1] == [settings.bos_token_id if start is None else start] :]
        length = next((at + 1 for at, token in enumerate(row) if token in ends), None)
        sequences.append(row[:length])
        unfinished += length is None
    return sequences, unfinished


def _predicted(outputs: Tensor, target: Target, cutoff: float) -> dict[str, list[Any]]:
    if target.kind in ("tokens", "pixels"):
        best = outputs.argmax(dim=2 if target.kind == "tokens" else 1)
        if target.classes:  # the pixel values that the masks had
            values = torch.tensor(list(map(int, target.classes)))
            best = values[outputs[:, : target.outputs].argmax(dim=1)]
        return {"prediction": list(map(_json, best.tolist()))}
    outputs = outputs.reshape(len(outputs), -1)
    if target.kind in ("number", "image"):
        values = outputs * target.scale + target.shift
        names = [f"prediction/{at}" for at in range(target.outputs)]
        names = names if len(names) > 1 else ["prediction"]
        return {
            n: [f"{v:.9g}" for v in row] for n, row in zip(names, values.T.tolist(), strict=True)
        }
    probabilities, classes = inference.probabilities(outputs, target), inference.label_names(target)
    chosen: list[Any]
    if target.kind == "labels":
        named = list(map(printable, target.classes)) or range(target.outputs)
        chosen = [_json(list(compress(named, row))) for row in (outputs > cutoff).tolist()]
    else:
        best = outputs[:, 1] - outputs[:, 0] > cutoff if cutoff else probabilities.argmax(dim=1)
        labels = list(map(_cell, classes))
        chosen = [labels[at] for at in best.tolist()]
    return {"prediction": chosen} | {
        f"probability/{printable(name)}": [f"{p:.6g}" for p in row]
        for name, row in zip(classes, probabilities.T.tolist(), strict=True)
    }


def _json(value: list[Any]) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _cell(value: Any) -> Any:
    """A label such as -1 is a number, not a formula."""
    if not isinstance(value, str) or re.fullmatch(r"([+-]?[0-9]+(\.[0-9]+)?)?", value):
        return value
    return as_text(printable(value))
