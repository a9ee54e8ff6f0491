"""Statistics of a model's parameters, keyed `{model}/{layer}/{W|b}/{data|grad}/{statistic}`.

A run takes them every round, so they must be cheap: values go to the host in one transfer, and of
a large group only those near a percentile are sorted.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fedsim.dpsgd.norms import joint_norm
from fedsim.errors import suggestion
from fedsim.learning.flat import flatten
from fedsim.learning.stepper import Trainable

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
    summary = _summarise(_read(group, attr_name).values())
    return _keyed(summary.statistics, model_name, layer_name, kind, attr_name)


def sparsity(
    model: nn.Module | Trainable, include_bias: bool = False, layer_name: str | None = None
) -> dict[str, float]:
    """How many weights, or weights and biases, are exactly zero."""
    module, model_name = _unwrapped(model)
    groups = _by_kind(_layer(module, layer_name), _biases(module))
    kind, group = ("Wb", groups["W"] + groups["b"]) if include_bias else ("W", groups["W"])
    summary = _summarise(_read(group, "data").values())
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
    summary = _summarise([] if data is None else _on_host([data]), chosen, levels)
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
            summaries[key] = _summarise(pieces)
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


def _read(parameters: Iterable[Tensor], attribute: str) -> dict[Tensor, np.ndarray]:
    """The `data` or `grad` of each parameter that has one."""
    found = {p: tensor for p in parameters if (tensor := getattr(p, attribute)) is not None}
    return dict(zip(found, _on_host(found.values()), strict=True))


def _zero_count(*summaries: Summary) -> dict[str, float]:
    if not any(summary.size for summary in summaries):
        return {"zeros": math.nan}
    return {"zeros": sum(summary.zeros for summary in summaries)}


def _on_host(tensors: Collection[Tensor]) -> list[np.ndarray]:
    """Each tensor as a flat array of float32 or float64, all moved in one transfer."""
    flat = flatten(tensor.to_dense() for tensor in tensors).cpu()
    if flat.is_complex():
        raise ValueError("Complex values have no order, so no statistics. Measure their abs().")
    if flat.dtype != torch.float64:  # numpy has no bfloat16, and float32 would round integers
        flat = flat.float() if flat.is_floating_point() else flat.double()
    values = flat.numpy()
    bounds = accumulate((tensor.numel() for tensor in tensors), initial=0)
    return [values[start:end] for start, end in pairwise(bounds)]


def _summarise(
    pieces: Collection[np.ndarray],
    statistics: Sequence[str] = STATISTICS,
    percentiles: Sequence[float] = PERCENTILES,
) -> Summary:
    values = np.concatenate([np.empty(0, np.float32), *pieces])
    names = [*statistics, *(f"percentile/{index}" for index in range(len(percentiles)))]
    low, high = (float(values.min()), float(values.max())) if len(values) else (math.nan, math.nan)
    if math.isnan(low):
        numbers = [math.nan] * len(names)
    else:
        known = {"min": low, "max": high, **_moments(values)}
        numbers = [known[name] for name in statistics]
        numbers += _percentiles(values, percentiles, low, high)
    zeros = int(np.count_nonzero(values == 0))
    return Summary(dict(zip(names, numbers, strict=True)), len(values), zeros)


def _moments(values: np.ndarray) -> dict[str, float]:
    # einsum, since `@` would wake the threads of numpy's BLAS, which then fight torch's.
    with np.errstate(invalid="ignore", over="ignore"):
        deviations = values.astype(np.float64)
        mean = float(np.einsum("i->", deviations)) / len(values)
        deviations -= mean
        variance = float(np.einsum("i,i->", deviations, deviations)) / len(values)
    return {"mean": mean, "std": math.sqrt(variance)}


def _percentiles(
    values: np.ndarray, levels: Sequence[float], low: float, high: float
) -> list[float]:
    positions = [level / 100 * (len(values) - 1) for level in levels]
    ranks = np.array([(math.floor(at), math.ceil(at)) for at in positions], dtype=np.intp)
    neighbours = _at_ranks(values, ranks, low, high).tolist()
    # Unlike `below + share * (above - below)`, this keeps an infinity from turning into NaN.
    return [
        below if below == above else (1 - at % 1) * below + at % 1 * above
        for at, (below, above) in zip(positions, neighbours, strict=True)
    ]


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
