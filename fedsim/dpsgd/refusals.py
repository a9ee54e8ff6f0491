"""Models for which a mechanism's guarantee would not hold."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedsim.device_errors import raise_device_error
from fedsim.errors import InputError, describe
from fedsim.inputs import Inputs, cloned, each_input, first_input, pick
from fedsim.randomness import seeded_globals, seeded_torch, stream
from fedsim.tensors import identical, raw_bytes
from fedsim.vmap.inspection import (
    backbone,
    draws_random_numbers,
    trace,
    trial_copy,
    without_dropout,
)
from fedsim.vmap.scripted import Scripted

_SWAP = "Use nn.GroupNorm or nn.LayerNorm in its place"
_WRITES = (
    "Privacy cannot cover the {kind} {name!r}: the forward pass writes to it, with no clipping or "
    f"noise. {_SWAP}, or set track_running_stats=False, or remove it."
)
_ALONE = (
    "Sample-level privacy runs each example alone, and on a batch of one this model {}. Give "
    'squeeze() its axis, take no statistic over the batch, or use level = "client".'
)


def refuse_leaky_layers(model: nn.Module) -> None:
    """Layers through which one example reaches the model without being clipped."""
    for name, module in model.named_modules():
        layer = f"the layer {name!r} ({type(module).__name__})"
        if isinstance(module, _BatchNorm):
            raise InputError(
                f"Sample-level privacy cannot cover {layer}: it mixes examples. {_SWAP}. "
                'For resnet20, set model.norm = "group".'
            )
        if getattr(module, "track_running_stats", False):
            raise InputError(
                f"Sample-level privacy cannot cover {layer}: it keeps running statistics. "
                f"{_SWAP}, or set track_running_stats=False."
            )
    refuse_max_norm(model)


def refuse_max_norm(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise InputError(
                f"Privacy cannot cover the embedding {name!r}: with max_norm it rewrites the rows "
                "that it looks up. Remove max_norm."
            )


@contextmanager
def holding_state(
    model: nn.Module, parameters_too: bool = False, refusal: str = _WRITES
) -> Iterator[None]:
    """Refuse, and undo, whatever a forward pass writes into the model."""

    def state() -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = dict(model.named_buffers())
        if parameters_too:
            shared = backbone(model)
            tensors |= {name: p for name, p in model.named_parameters() if name not in shared}
        return tensors

    before = {name: tensor.detach().clone() for name, tensor in state().items()}
    try:
        yield
    finally:
        changed = {
            n: t for n, t in state().items() if not (n in before and identical(t, before[n]))
        }
        for name, tensor in changed.items():
            if name in before:
                tensor.data = before[name]
    for name, tensor in changed.items():
        kind = "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
        raise InputError(refusal.format(kind=kind, name=name))


@contextmanager
def watching_backbone(model: nn.Module) -> Iterator[None]:
    """Refuse a write to frozen parameters that are too large to copy, and so to put back."""

    def checksums() -> dict[str, int]:
        return {name: zlib.crc32(raw_bytes(p)) for name, p in backbone(model).items()}

    before = checksums()
    yield
    for name, _ in sorted(checksums().items() - before.items()):
        raise InputError(
            f"model: the forward pass writes to the frozen parameter {name!r}, which all clients "
            "share, so one's data could reach the others. Remove what writes to it."
        )


@torch.no_grad()
def refuse_writing(model: nn.Module, x: Any) -> None:
    """Try a forward pass in the model's present mode. One that is let through leaves no trace."""
    device = next(model.parameters()).device
    with (
        seeded_torch(stream(0, "trial"), device),
        holding_state(model, parameters_too=True),
        watching_backbone(model),
    ):
        model(x)


@torch.no_grad()
def refuse_remembering(model: nn.Module, x: Inputs) -> None:
    """State in plain attributes, which no list of tensors shows: does one pass change the next?"""
    device = first_input(x).device
    other = each_input(lambda t: 3 * t[1:] + 1 if t.is_floating_point() else t[1:].flip(0), x)

    def outputs(*earlier: Inputs) -> Tensor:
        with seeded_torch(stream(0, "trial"), device):
            trial = trial_copy(model, dtype=None)
        for each in earlier:
            with suppress(Exception):  # it may check the range of its inputs
                trial(cloned(each))
        with seeded_globals(stream(1, "trial"), device):
            return torch.stack([trial.train(mode)(cloned(x)) for mode in (False, True)]).cpu()

    fresh, used = (each.double().nan_to_num(0, 0, 0) for each in (outputs(), outputs(other)))
    if not (fresh - used).norm() <= 1e-5 * fresh.norm():
        raise InputError(
            "Privacy cannot cover this model: a forward pass changes what later ones give, so it "
            "keeps state that would carry rows to others with no clipping or noise. Have `forward` "
            "set no attribute that it reads, and draw from torch's global generator."
        )


def forget_after_each_pass(model: nn.Module) -> None:
    """From now on, whatever a forward pass assigns in the model or in a copy of it is put back.

    For texts, where no trial can try every length: some models keep tables for the longest so far.
    """
    before: list[list[tuple[dict[str, Any], dict[str, Any]]]] = []

    def note(root: nn.Module, _: Any) -> None:
        tables = (table for each in root.modules() for table in (vars(each), each._buffers))
        before.append([(table, dict(table)) for table in tables])

    def put_back(*_: Any) -> None:
        for table, entries in before.pop():
            table.clear()
            table.update(entries)

    model.register_forward_pre_hook(note, prepend=True)
    model.register_forward_hook(put_back, always_call=True)


def refuse_scripts(model: nn.Module) -> None:
    if any(isinstance(module, Scripted) for module in model.modules()):
        raise InputError(
            "Privacy cannot cover a TorchScript module that trains, since its layers and state "
            "cannot be checked. Return the module as it was before torch.jit.script or trace."
        )


@torch.no_grad()
def refuse_mixing(model: nn.Module, x: Inputs) -> None:
    """Private training runs each example alone, so such a model would not be the one it tests."""
    trial = trial_copy(model, dtype=None)
    with without_dropout():
        together = trial(cloned(x))
        rows = torch.arange(len(together), device=together.device)
        try:
            alone = torch.cat([trial(pick(x, row)) for row in rows.split(1)]).view(together.shape)
        except Exception as error:
            raise_device_error(error)
            raise InputError(_ALONE.format(f"raises {describe(error)}")) from error
        is_random = draws_random_numbers(trial, x)
    # A row that is not finite on its own counts as zero in training, and says nothing of mixing.
    is_finite = alone.reshape(len(alone), -1).isfinite().all(dim=1)
    if not is_finite.any() and together.isfinite().all():
        raise InputError(_ALONE.format("gives NaN or infinity"))
    together, alone = together[is_finite].cpu().double(), alone[is_finite].cpu().double()
    if is_random or (gap := (together - alone).norm()) <= 5e-3 * together.norm():
        return
    if not (gap <= 5e-2 * together.norm() and trace(trial, x).is_half):
        raise InputError(
            "Sample-level privacy cannot cover this model: an example's output depends on the "
            'rest of its batch. Normalise within each example, or use level = "client".'
        )
