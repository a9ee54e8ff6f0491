"""Statistics of a model's parameters, keyed `{model}/{layer}/{W|b}/{data|grad}/{statistic}`."""

import math
import re
from collections.abc import Collection, Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fedsim.errors import suggestion
from fedsim.learning.callbacks.context import DEFAULT_MODEL_NAME
from fedsim.learning.learner import Learner
from fedsim.learning.summaries import PERCENTILES, STATISTICS, Summary, on_host, summarise
from fedsim.privacy.norms import joint_norm

ALL_LAYERS = "*"

_KINDS = {"weight": "W", "bias": "b", "W": "W", "b": "b"}
_ATTRIBUTES = ("data", "grad")
# A ParameterList adds `.0` to the name that its owner gave it, and a parametrisation `.original`.
_BIAS_NAME = re.compile(r"(^|[._])bias(es)?\d*(_\w*)?(\.\d+|\.original\d*)?$")


def weight_statistics(
    model: nn.Module | Learner, layer_name: str | None = None
) -> dict[str, float]:
    """Statistics of the weights, which are all the parameters that are not biases."""
    return parameter_statistics(model, "weight", "data", layer_name)


def bias_statistics(model: nn.Module | Learner, layer_name: str | None = None) -> dict[str, float]:
    """Statistics of the biases, which are the parameters with the word `bias` in their name."""
    return parameter_statistics(model, "bias", "data", layer_name)


def weight_gradient_statistics(
    model: nn.Module | Learner, layer_name: str | None = None
) -> dict[str, float]:
    """Statistics of the gradients of those weights that have one."""
    return parameter_statistics(model, "weight", "grad", layer_name)


def bias_gradient_statistics(
    model: nn.Module | Learner, layer_name: str | None = None
) -> dict[str, float]:
    """Statistics of the gradients of those biases that have one."""
    return parameter_statistics(model, "bias", "grad", layer_name)


def parameter_statistics(
    model: nn.Module | Learner, param_name: str, attr_name: str, layer_name: str | None = None
) -> dict[str, float]:
    """Statistics of one kind of parameter. All are NaN if there is nothing to measure.

    Args:
        model: A module, or a Learner, whose `model_name` then starts the keys.
        param_name: `weight` or `bias`; `W` and `b` mean the same.
        attr_name: `data` or `grad`.
        layer_name: A dotted module name, pooled with its children. By default, the whole model.
    """
    _require_known("param_name", param_name, _KINDS)
    _require_known("attr_name", attr_name, _ATTRIBUTES)
    module, model_name = _unwrapped(model)
    kind = _KINDS[param_name]
    group = _by_kind(_layer(module, layer_name), _biases(module))[kind]
    summary = summarise(_read(group, attr_name).values())
    return _keyed(summary.statistics, model_name, layer_name, kind, attr_name)


def sparsity(
    model: nn.Module | Learner, include_bias: bool = False, layer_name: str | None = None
) -> dict[str, float]:
    """How many weights, or weights and biases, are exactly zero."""
    module, model_name = _unwrapped(model)
    groups = _by_kind(_layer(module, layer_name), _biases(module))
    kind, group = ("Wb", groups["W"] + groups["b"]) if include_bias else ("W", groups["W"])
    summary = summarise(_read(group, "data").values())
    return _keyed(_zero_count(summary), model_name, layer_name, kind, "sparsity")


def as_statistics(
    data: Tensor | ArrayLike | None,
    model_name: str,
    param_name: str,
    attr_name: str,
    *,
    layer_name: str | None = None,
    statistics: Iterable[str] = STATISTICS,
    percentiles: Iterable[float] = PERCENTILES,
) -> dict[str, float]:
    """Statistics of any tensor. The names only label the keys, with `weight` as W and `bias` as b.

    `statistics` are some of min, max, mean and std. `percentiles` run from 0 to 100, and are keyed
    by their position: `percentile/0` is the first.
    """
    chosen = [statistics] if isinstance(statistics, str) else list(statistics)
    for name in chosen:
        _require_known("statistic", name, STATISTICS)
    levels = [float(level) for level in percentiles]
    if not all(0 <= level <= 100 for level in levels):
        raise ValueError(f"Percentiles must be between 0 and 100, not {levels}.")
    if data is not None and not isinstance(data, Tensor):
        data = torch.from_numpy(np.array(data))  # torch would read Python's floats as float32
    summary = summarise([] if data is None else on_host([data]), chosen, levels)
    kind = _KINDS.get(param_name, param_name)
    return _keyed(summary.statistics, model_name, layer_name, kind, attr_name)


def round_statistics(
    model: nn.Module, frozen_too: bool = True, model_name: str = DEFAULT_MODEL_NAME
) -> dict[str, float]:
    """All that the functions above report, for `*` and each module that owns parameters.

    The keys and their order depend on the model's structure alone. Parameters on the root module
    show under `*`, which is the root's name. Without `frozen_too`, only what trains is measured.
    """
    biases = _biases(model)
    parameters = [p for p in model.parameters() if frozen_too or p.requires_grad]
    arrays = {attribute: _read(parameters, attribute) for attribute in _ATTRIBUTES}
    summaries: dict[tuple[int, ...], Summary] = {}

    def summary(group: list[Tensor], attribute: str) -> Summary:
        pieces = [arrays[attribute][member] for member in group if member in arrays[attribute]]
        key = tuple(map(id, pieces))
        if key not in summaries:  # a model's only layer, or a tied one, repeats an earlier group
            summaries[key] = summarise(pieces)
        return summaries[key]

    row: dict[str, float] = {}
    for name, layer in model.named_modules():
        if layer is not model and not any(p in arrays["data"] for p in layer.parameters(False)):
            continue
        groups = _by_kind(layer, biases)
        for kind, group in groups.items():
            for attribute in _ATTRIBUTES:
                statistics = summary(group, attribute).statistics
                row |= _keyed(statistics, model_name, name, kind, attribute)
        for kinds in ("W", "Wb"):
            zeros = _zero_count(*(summary(groups[kind], "data") for kind in kinds))
            row |= _keyed(zeros, model_name, name, kinds, "sparsity")
    return row


def _keyed(
    values: dict[str, float], model_name: str, layer_name: str | None, kind: str, attribute: str
) -> dict[str, float]:
    prefix = f"{model_name}/{layer_name or ALL_LAYERS}/{kind}/{attribute}/"
    return {prefix + name: value for name, value in values.items()}


def _require_known(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ValueError(f"Unknown {what} {name!r}. {suggestion(str(name), known)}")


def _unwrapped(model: nn.Module | Learner) -> tuple[nn.Module, str]:
    if isinstance(model, Learner):
        return model.model, model.model_name
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch module or a Learner, not {type(model).__name__}.")
    return model, DEFAULT_MODEL_NAME


def _layer(model: nn.Module, layer_name: str | None) -> nn.Module:
    modules = model.named_modules(remove_duplicate=False)
    layers = {name or ALL_LAYERS: module for name, module in modules}
    name = ALL_LAYERS if layer_name in (None, "") else layer_name
    _require_known("layer", name, layers)
    return layers[name]


def _biases(model: nn.Module) -> set[Tensor]:
    return {parameter for name, parameter in model.named_parameters() if _BIAS_NAME.search(name)}


def _by_kind(layer: nn.Module, biases: set[Tensor]) -> dict[str, list[Tensor]]:
    """Each parameter of a layer and its children, once. What is not a bias is a weight."""
    groups: dict[str, list[Tensor]] = {"W": [], "b": []}
    for parameter in layer.parameters():
        groups["b" if parameter in biases else "W"].append(parameter)
    return groups


def _read(parameters: Iterable[Tensor], attribute: str) -> dict[Tensor, np.ndarray]:
    """The `data` or `grad` of each parameter that has one."""
    found = {p: tensor for p in parameters if (tensor := getattr(p, attribute)) is not None}
    return dict(zip(found, on_host(found.values()), strict=True))


def _zero_count(*summaries: Summary) -> dict[str, float]:
    if not any(summary.size for summary in summaries):
        return {"zeros": math.nan}
    return {"zeros": sum(summary.zeros for summary in summaries)}


def gradient_norm(model: nn.Module) -> float:
    """Over all parameters. `joint_norm` is quick, but errs high where squares underflow."""
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    norm = float(joint_norm(gradients))
    return norm if norm > 1e-12 else math.hypot(*(g.cpu().double().norm() for g in gradients))
