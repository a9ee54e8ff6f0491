"""Small convolutional networks, for images of shape (channels, height, width)."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import nn

from fedsim.errors import InputError
from fedsim.models.dense import require_room, require_tensor


def lenet(input_shape: Sequence[int], num_outputs: int) -> nn.Sequential:
    """LeNet as in NIID-Bench (Li et al., arXiv 2102.02079)."""
    require_image("lenet", input_shape, smallest_side=16)
    features = OrderedDict(
        conv1=nn.Conv2d(input_shape[0], 6, kernel_size=5),
        relu1=nn.ReLU(),
        pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(6, 16, kernel_size=5),
        relu2=nn.ReLU(),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
    )
    require_room("model", (width := _output_width(features, input_shape), 120, 84, num_outputs))
    classifier = OrderedDict(
        fc1=nn.Linear(width, 120),
        relu3=nn.ReLU(),
        fc2=nn.Linear(120, 84),
        relu4=nn.ReLU(),
        fc3=nn.Linear(84, num_outputs),
    )
    return nn.Sequential(features | classifier)


def tanh_cnn(input_shape: Sequence[int], num_outputs: int) -> nn.Sequential:
    """The network that Tramèr and Boneh train privately (arXiv 2011.11660)."""
    require_image("tanh-cnn", input_shape, smallest_side=16)
    features = OrderedDict(
        conv1=nn.Conv2d(input_shape[0], 16, kernel_size=8, stride=2, padding=2),
        tanh1=nn.Tanh(),
        pool1=nn.MaxPool2d(2, stride=1),
        conv2=nn.Conv2d(16, 32, kernel_size=4, stride=2),
        tanh2=nn.Tanh(),
        pool2=nn.MaxPool2d(2, stride=1),
        flatten=nn.Flatten(),
    )
    require_room("model", (width := _output_width(features, input_shape), 32, num_outputs))
    classifier = OrderedDict(
        fc1=nn.Linear(width, 32),
        tanh3=nn.Tanh(),
        fc2=nn.Linear(32, num_outputs),
    )
    return nn.Sequential(features | classifier)


def require_image(name: str, input_shape: Sequence[int], smallest_side: int) -> None:
    require_tensor(name, input_shape)
    if len(input_shape) != 3 or not input_shape[0] or min(input_shape[1:]) < smallest_side:
        raise InputError(
            f"model.name {name!r} takes images of shape (channels, height, width), at least "
            f"{smallest_side} by {smallest_side}, but the inputs have shape {tuple(input_shape)}. "
            "The models 'linear' and 'mlp' take any shape."
        )


@torch.no_grad()
def _output_width(layers: OrderedDict[str, nn.Module], input_shape: Sequence[int]) -> int:
    return nn.Sequential(layers)(torch.zeros(1, *input_shape)).shape[1]
