"""A run's trained model, made again from its settings and its summary."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedsim import models
from fedsim.clients.methods.fedem import Mixture
from fedsim.data.federation import Target
from fedsim.errors import InputError
from fedsim.evaluation.calling import adapt, find_convention
from fedsim.experiment.sections import FROM_PYTHON
from fedsim.experiment.settings import ModelSettings
from fedsim.inputs import Inputs, pick
from fedsim.kernels import HALF
from fedsim.randomness import seeded_globals, stream
from fedsim.tensors import raw_bytes, widened
from fedsim.user_code import complete_options, load_function
from fedsim.vmap.scripted import without_scripts

_MIXTURE = "mixture_weights"  # of FedEM, whose model is several of the experiment's


class _SavedMixture(Mixture):
    """It mixes one tensor from each component, and only an input shows where that tensor is."""

    def __init__(self, components: Sequence[nn.Module], target: Target) -> None:
        super().__init__(list(map(without_scripts, components)))
        self._target, self._is_adapted = target, False

    def forward(self, x: Inputs) -> Tensor:
        if not self._is_adapted:
            half = next((p.dtype for p in self.parameters() if p.dtype in HALF), None)
            pair = pick(x, torch.zeros(2, dtype=torch.int64))
            for each in self.components:
                adapt(each, find_convention(each, pair, None, self._target, half))
            self.train(self.training)
            self._is_adapted = True
        return super().forward(x)


def rebuild(
    settings: Mapping[str, Any],
    summary: Mapping[str, Any],
    state: Mapping[str, Tensor],
    factory: Callable[..., nn.Module] | None,
    run_code: bool,
) -> nn.Module:
    named = ModelSettings.model_validate(settings.get("model", {}))
    if factory is None:
        factory = _named_factory(named.name, run_code)
    elif isinstance(factory, nn.Module) or not callable(factory):
        kind = type(factory).__name__
        raise InputError(f"model: pass the function or class that makes it, not a {kind}.")
    _, wanted = complete_options(factory, named.options, "model", _from_the_data(summary))
    # The run's own seed, for any random buffer that the state dict leaves out.
    with seeded_globals(stream(settings.get("seed", 0), "initial weights"), torch.device("cpu")):
        make = partial(factory, **named.options, **wanted)
        model = make()
        # By the weights and not the settings, which do not name a method passed from Python.
        if _MIXTURE in state and _MIXTURE not in model.state_dict():
            components = [model, *(make() for _ in state[_MIXTURE][1:])]
            model = _SavedMixture(components, Target(**summary["target"]))
    if checksum := summary.get("frozen_checksum"):  # the factory gives what the run did not save
        if frozen_checksum(model) != checksum:
            raise InputError(
                "model: its frozen parameters are not those that the run trained on, and the run "
                "did not save them. Pass its factory, with the same pretrained weights."
            )
        state = {**model.state_dict(), **state}
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split())
        raise InputError(f"model: it does not fit the run's saved weights. {cause}") from error
    return model.eval()


def frozen_checksum(model: nn.Module) -> str:
    """Of its frozen parameters. In float32, since a layer that partly trains is widened."""
    checksum = 0
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            checksum = zlib.crc32(
                raw_bytes(widened(parameter)), zlib.crc32(name.encode(), checksum)
            )
    return f"{checksum:08x}"


def _named_factory(name: str, run_code: bool) -> Callable[..., nn.Module]:
    if name == FROM_PYTHON:
        raise InputError("model: it was a Python object. Pass its factory: run.model(factory).")
    if name not in models.BUILT_IN and not run_code:
        raise InputError(
            f"model: making it would run the code in {name}. Pass its factory, as in "
            "run.model(factory), or run.model(run_code=True) if you trust that file."
        )
    return load_function(name, "model", models.BUILT_IN)


def _from_the_data(summary: Mapping[str, Any]) -> dict[str, Any]:
    shape = summary["input_shape"]
    if isinstance(shape, dict):
        shape = {key: tuple(sizes) for key, sizes in shape.items()}
    else:
        shape = tuple(shape)
    return {"input_shape": shape, "num_outputs": summary["target"]["outputs"]}
