"""Statistics of a model's parameters, keyed `{model}/{layer}/{W|b}/{data|grad}/{statistic}`.

A run takes them every round, so they must be cheap: a GPU works them out and is waited for once,
and of a large group a CPU sorts only the values near a percentile.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fedsim.dpsgd.norms import joint_norm
from fedsim.errors import suggestion
from fedsim.learning.flat import flatten
from fedsim.learning.stepper import Trainable
from fedsim.tensors import sent

DEFAULT_MODEL_NAME = "model"
ALL_LAYERS = "*"
STATISTICS = ("min", "max", "mean", "std")
# The median of a normal distribution, and one, two and three deviations to either side.
PERCENTILES = (0.13, 2.28, 15.87, 50.0, 84.13, 97.72, 99.87)

_BINS = 2048
_KINDS = {"weight": "W", "bias": "b", "W": "W", "b": "b"}
_ATTRIBUTES = ("data", "grad")
# A ParameterList adds `.0` to the name that its owner gave it, and a parametrisation `.original`.
_BIAS_NAME = re.compile(r"(^|[._])bias(es)?\d*(_\w*)?(\.\d+|\.original\d*)?$")


def weight_statistics(
    model: nn.Module | Trainable, layer_name: str | None = None
) -> dict[str, float]:
    """Statistics of the weights, which are all the parameters that are not biases."""
    return parameter_statistics(model, "weight", "data", layer_name)


def bias_statistics(
    model: nn.Module | Trainable, layer_name: str | None = None
) -> dict[str, float]:
    """Statistics of the biases, which are the parameters with the word `bias` in their name."""
    return parameter_statistics(model, "bias", "data", layer_name)


def weight_gradient_statistics(
    model: nn.Module | Trainable, layer_name: str | None = None
) -> dict[str, float]:
    """Statistics of the gradients of those weights that have one."""
    return parameter_statistics(model, "weight", "grad", layer_name)


def bias_gradient_statistics(
    model: nn.Module | Trainable, layer_name: str | None = None
) -> dict[str, float]:
    """Statistics of the gradients of those biases that have one."""
    return parameter_statistics(model, "bias", "grad", layer_name)


def parameter_statistics(
    model: nn.Module | Trainable, param_name: str, attr_name: str, layer_name: str | None = None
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
    (summary,) = _summarise([_read(group, attr_name)])
    return _keyed(summary.statistics, model_name, layer_name, kind, attr_name)


def sparsity(
    model: nn.Module | Trainable, include_bias: bool = False, layer_name: str | None = None
) -> dict[str, float]:
    """How many weights, or weights and biases, are exactly zero."""
    module, model_name = _unwrapped(model)
    groups = _by_kind(_layer(module, layer_name), _biases(module))
    kind, group = ("Wb", groups["W"] + groups["b"]) if include_bias else ("W", groups["W"])
    (summary,) = _summarise([_read(group, "data")])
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
    (summary,) = _summarise([[] if data is None else [data]], chosen, levels)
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
    measured = {p for p in model.parameters() if frozen_too or p.requires_grad}
    layers = {
        name: _by_kind(layer, biases)
        for name, layer in model.named_modules()
        if layer is model or not measured.isdisjoint(layer.parameters(False))
    }
    # A model's only layer, or a tied one, repeats an earlier group.
    keys = {
        (name, kind, attribute): (attribute, *(id(p) for p in group if p in measured))
        for name, kinds in layers.items()
        for kind, group in kinds.items()
        for attribute in _ATTRIBUTES
    }
    groups = {
        key: _read([p for p in layers[name][kind] if p in measured], attribute)
        for (name, kind, attribute), key in keys.items()
    }
    summaries = dict(zip(groups, _summarise(list(groups.values())), strict=True))

    row: dict[str, float] = {}
    for name, kinds in layers.items():
        for kind, attribute in product(kinds, _ATTRIBUTES):
            statistics = summaries[keys[name, kind, attribute]].statistics
            row |= _keyed(statistics, model_name, name, kind, attribute)
        for joint in ("W", "Wb"):
            zeros = _zero_count(*(summaries[keys[name, kind, "data"]] for kind in joint))
            row |= _keyed(zeros, model_name, name, joint, "sparsity")
    return row


def gradient_norm(model: nn.Module) -> float:
    """Over all parameters. `joint_norm` is quick, but errs high where squares underflow."""
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    norm = float(joint_norm(gradients))
    return norm if norm > 1e-12 else math.hypot(*(g.cpu().double().norm() for g in gradients))


class Summary(NamedTuple):
    statistics: dict[str, float]
    size: int
    zeros: int


def _keyed(
    values: dict[str, float], model_name: str, layer_name: str | None, kind: str, attribute: str
) -> dict[str, float]:
    prefix = f"{model_name}/{layer_name or ALL_LAYERS}/{kind}/{attribute}/"
    return {prefix + name: value for name, value in values.items()}


def _require_known(what: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise ValueError(f"Unknown {what} {name!r}. {suggestion(str(name), known)}")


def _unwrapped(model: nn.Module | Trainable) -> tuple[nn.Module, str]:
    if isinstance(model, nn.Module):
        return model, DEFAULT_MODEL_NAME
    if not hasattr(model, "model_name"):
        raise TypeError(f"Expected a torch module or a Learner, not {type(model).__name__}.")
    return model.model, model.model_name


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


def _read(parameters: Iterable[Tensor], attribute: str) -> list[Tensor]:
    """The `data` or `grad` of each parameter that has one."""
    return [tensor for p in parameters if (tensor := getattr(p, attribute)) is not None]


def _zero_count(*summaries: Summary) -> dict[str, float]:
    if not any(summary.size for summary in summaries):
        return {"zeros": math.nan}
    return {"zeros": sum(summary.zeros for summary in summaries)}


def _summarise(
    groups: Sequence[list[Tensor]],
    statistics: Sequence[str] = STATISTICS,
    percentiles: Sequence[float] = PERCENTILES,
) -> list[Summary]:
    names = [*statistics, *(f"percentile/{index}" for index in range(len(percentiles)))]
    sizes = [sum(tensor.numel() for tensor in group) for group in groups]
    positions = [[level / 100 * (size - 1) for level in percentiles] for size in sizes]
    measures = [
        _measure(group, [rounded(at) for at in places for rounded in (math.floor, math.ceil)])
        for group, size, places in zip(groups, sizes, positions, strict=True)
        if size
    ]
    queued = [each for each in measures if isinstance(each, Tensor)]
    fetched = iter(torch.stack(queued).tolist() if queued else ())
    found = (next(fetched) if isinstance(each, Tensor) else each for each in measures)

    summaries = []
    for size, places in zip(sizes, positions, strict=True):
        zeros, low, high, mean, std, *neighbours = next(found) if size else [0, *[math.nan] * 4]
        numbers = [math.nan] * len(names)
        if not math.isnan(high):
            known = {"min": low, "max": high, "mean": mean, "std": std}
            # Unlike `below + share * (above - below)`, this keeps an infinity from turning to NaN.
            numbers = [known[name] for name in statistics] + [
                below if below == above else (1 - at % 1) * below + at % 1 * above
                for at, below, above in zip(places, neighbours[::2], neighbours[1::2], strict=True)
            ]
        summaries.append(Summary(dict(zip(names, numbers, strict=True)), size, int(zeros)))
    return summaries


def _measure(group: list[Tensor], ranks: list[int]) -> list[float] | Tensor:
    """The count of zeros, the least, the most, the mean, the deviation, and those of `ranks`."""
    values = flatten(tensor.to_dense() for tensor in group)
    if values.is_complex():
        raise ValueError("Complex values have no order, so no statistics. Measure their abs().")
    values = values.cpu() if values.is_mps else values  # which has no float64
    if values.dtype != torch.float64:  # numpy has no bfloat16, and float32 would round integers
        values = values.float() if values.is_floating_point() else values.double()
    if values.is_cpu:
        return _measure_on_host(values.numpy(), np.array(ranks, dtype=np.intp))
    picked = values.sort().values[sent([0, len(values) - 1, *ranks], values.device)].double()
    std, mean = torch.std_mean(values.double(), correction=0)
    zeros = (values == 0).sum().double()
    return torch.cat([zeros[None], picked[:2], mean[None], std[None], picked[2:]])


def _measure_on_host(values: np.ndarray, ranks: np.ndarray) -> list[float]:
    # einsum, since `@` would wake the threads of numpy's BLAS, which then fight torch's.
    with np.errstate(invalid="ignore", over="ignore"):
        deviations = values.astype(np.float64)
        mean = float(np.einsum("i->", deviations)) / len(values)
        deviations -= mean
        variance = float(np.einsum("i,i->", deviations, deviations)) / len(values)
    low, high = float(values.min()), float(values.max())
    picked = _at_ranks(values, ranks, low, high).tolist()
    return [int(np.count_nonzero(values == 0)), low, high, mean, math.sqrt(variance), *picked]


def _at_ranks(values: np.ndarray, ranks: np.ndarray, low: float, high: float) -> np.ndarray:
    """Exactly `np.sort(values)[ranks]`, from sorting only the histogram bins that hold a rank.

    On AMD's Zen 4, where numpy's AVX-512 sort is slow, this is several times faster than a sort.
    """
    if len(values) < _BINS or not 1e-30 < high - low < 1e30:  # few, or scaling would overflow
        return np.sort(values)[ranks]
    bins = ((values - low) * (_BINS / (high - low))).astype(np.intp)
    counts = np.bincount(bins)
    rank_bins = counts.cumsum().searchsorted(ranks, side="right")
    is_kept = np.zeros(len(counts), dtype=bool)
    is_kept[rank_bins] = True
    dropped_below = np.where(is_kept, 0, counts).cumsum()[rank_bins]
    return np.sort(values[is_kept.take(bins)])[ranks - dropped_below]
