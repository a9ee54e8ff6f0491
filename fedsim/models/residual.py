"""The residual network for small images of He et al. (arXiv 1512.03385, section 4.2)."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from fedsim import limits
from fedsim.errors import InputError
from fedsim.models.convolutional import require_image

_WIDTHS = (16, 32, 64)
_NORMS: dict[str, Callable[[int], nn.Module]] = {
    "batch": nn.BatchNorm2d,
    "group": partial(nn.GroupNorm, 8),
}


def resnet20(
    input_shape: Sequence[int], num_outputs: int, num_layer_groups: int = 3, norm: str = "batch"
) -> nn.Sequential:
    """Three stages of `num_layer_groups` blocks each, so 6n + 2 layers: 20 by default."""
    require_image("resnet20", input_shape, smallest_side=8)
    if type(num_layer_groups) is not int or num_layer_groups < 1:
        raise InputError(
            f"model.num_layer_groups: {num_layer_groups!r} is not a whole number from 1. "
            "The depth is 6n + 2, so 3 gives 20 layers and 9 gives 56."
        )
    limits.check("model.num_layer_groups", num_layer_groups, limits.PARTS, "blocks in a stage")
    if not isinstance(norm, str) or norm not in _NORMS:
        raise InputError(f'model.norm: {norm!r} is neither "batch" nor "group".')

    width, make_norm = _WIDTHS[0], _NORMS[norm]
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv=_convolution(input_shape[0], width), norm=make_norm(width), relu=nn.ReLU()
    )
    for stage, wider in enumerate(_WIDTHS, start=1):
        inputs = [width, *[wider] * (num_layer_groups - 1)]
        layers[f"stage{stage}"] = nn.Sequential(*(Block(n, wider, make_norm) for n in inputs))
        width = wider
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten())
    layers["fc"] = nn.Linear(width, num_outputs)
    return nn.Sequential(layers)


def top_classes(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each example's best class, `[B]`, and its best five in order: all, if there are fewer."""
    if scores.ndim != 2:
        raise ValueError(f"Expected scores of shape [B, classes], not {tuple(scores.shape)}.")
    best = scores.topk(min(5, scores.shape[1]), dim=1).indices
    return best[:, 0], best


class Block(nn.Module):
    """A block that widens also halves the image. Its shortcut then adds channels of zeros."""

    def __init__(self, inputs: int, outputs: int, make_norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self._added_channels = outputs - inputs
        self.conv1 = _convolution(inputs, outputs, stride=2 if self._added_channels else 1)
        self.norm1 = make_norm(outputs)
        self.conv2 = _convolution(outputs, outputs)
        self.norm2 = make_norm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.norm2(self.conv2(F.relu(self.norm1(self.conv1(x)))))
        if self._added_channels:
            x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 0, self._added_channels))
        return F.relu(x + residual)


def _convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel_size=3, stride=stride, padding=1, bias=False)
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    return layer
