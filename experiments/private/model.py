"""A linear model on fixed features of an image: how sharp its edges and lines are, and where.

Each image is transformed alone, with no statistic of any other, so the features cost no privacy.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def linear_on_edges(input_shape: tuple[int, ...], num_outputs: int) -> nn.Sequential:
    if len(input_shape) != 3 or input_shape[0] != 1 or min(input_shape[1:]) < 8:
        raise ValueError(f"it takes grey images from 1x8x8, and the inputs are {input_shape}")
    edges = Edges()
    num_features = edges(torch.zeros(1, *input_shape)).shape[1]
    return nn.Sequential(edges, nn.Linear(num_features, num_outputs))


class Edges(nn.Module):
    """From `[B, 1, 28, 28]` in [0, 1] to `[B, 441]`: nine 7x7 maps of mean 0 and variance 1."""

    def __init__(self) -> None:
        super().__init__()
        pixels = torch.eye(9).view(9, 1, 3, 3)
        before, centre, after = pixels[:4], pixels[4], pixels.flip(0)[:4]  # in four directions
        differences = torch.cat([after - before, after + before - 2 * centre])
        tent = torch.tensor([1, 3, 5, 7, 7, 5, 3, 1]) / 32
        self.filters = nn.Parameter(differences, requires_grad=False)
        self.windows = nn.Parameter(torch.outer(tent, tent).repeat(8, 1, 1, 1), requires_grad=False)

    def forward(self, images: Tensor) -> Tensor:
        edges = F.conv2d(images, self.filters.to(memory_format=torch.channels_last), padding=1)
        edges = F.conv2d(edges.abs_(), self.windows, stride=4, padding=2, groups=8)
        edges = (edges + 0.003).log()  # so that faint textures count beside the outline
        # What the filters, or nearby cells, have in common would use up the clip and tell little.
        edges = edges - 0.8 * edges.mean(dim=1, keepdim=True)
        maps = torch.cat([edges, F.avg_pool2d(images, 4).sqrt()], dim=1)
        maps = maps - 0.7 * F.avg_pool2d(maps, 3, stride=1, padding=1, count_include_pad=False)
        return F.layer_norm(maps, maps.shape[2:]).flatten(1)
