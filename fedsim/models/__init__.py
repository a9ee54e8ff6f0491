"""The built-in models. A factory takes `input_shape`, `num_outputs` and its own options."""

from collections.abc import Callable

from torch import nn

from fedsim.models.convolutional import lenet, tanh_cnn
from fedsim.models.dense import linear, mlp
from fedsim.models.recurrent import lstm
from fedsim.models.residual import resnet20, top_classes
from fedsim.models.unet import unet

__all__ = ["lenet", "linear", "lstm", "mlp", "resnet20", "tanh_cnn", "top_classes", "unet"]

BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    "linear": linear,
    "mlp": mlp,
    "lenet": lenet,
    "tanh-cnn": tanh_cnn,
    "resnet20": resnet20,
    "unet": unet,
    "lstm": lstm,
}
