"""What is particular to the models of transformers and PEFT. Neither package is imported."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.data.checks import IGNORED
from fedsim.inputs import Inputs, cloned, first_input


def _is_a(model: nn.Module, package: str, name: str) -> bool:
    kinds = type(model).__mro__
    return any(k.__name__ == name and k.__module__.startswith(f"{package}.") for k in kinds)


def is_peft(model: Any) -> bool:
    return _is_a(model, "peft", "PeftModel")


def transformer_in(model: Any) -> Any:
    """The model itself or the base of its adapters, if that is one of transformers'."""
    base = model.get_base_model() if is_peft(model) else model
    if not _is_a(base, "transformers", "PreTrainedModel"):
        return None
    # A subclass whose `forward` takes only x is the user's own wrapper.
    return base if len(inspect.signature(base.forward).parameters) > 1 else None


def call_settings(base: Any) -> dict[str, Any]:
    """Fields of a `Convention`."""
    taken, config = inspect.signature(base.forward).parameters, base.config
    has_decoder = getattr(config, "is_encoder_decoder", False) and base.can_generate()
    return {
        "options": (("use_cache", False),) if "use_cache" in taken else (),
        "takes_labels": has_decoder and "labels" in taken,
        "padding_id": max(0, getattr(config, "pad_token_id", None) or 0),
    }


def after_prompt(model: Any, x: Inputs, scores: Tensor) -> tuple[int, int | None] | None:
    """Prompt tuning scores its virtual tokens too. In a causal model, the last of them predicts the
    first label, so these places need no shift.
    """
    ids = x.get("input_ids") if isinstance(x, dict) else x
    if ids is None or not is_peft(model) or not model.active_peft_config.is_prompt_learning:
        return None
    task, virtual = model.active_peft_config.task_type, scores.shape[1] - ids.shape[1]
    if task == "SEQ_2_SEQ_LM" or virtual <= 0:
        return None
    return (virtual - 1, -1) if task == "CAUSAL_LM" else (virtual, None)


def is_causal(call: Callable[..., Any], x: Inputs, shape: Sequence[int]) -> bool:
    """Whether the model's own loss shifts its labels. If so it does not score the first, and its
    mean over that one alone is NaN.
    """
    labels = torch.full(tuple(shape), IGNORED, device=first_input(x).device)
    labels[:, 0] = 0
    output = call(cloned(x), labels=labels)
    loss = output[0] if isinstance(output, tuple) else getattr(output, "loss", None)
    return loss is not None and not loss.ndim and not bool(loss > 0)
