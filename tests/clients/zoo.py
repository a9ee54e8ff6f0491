"""Models as users write them, with the input shape of each."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support import CLASSES

VOCABULARY = 11


class Tutorial(nn.Module):
    """The shape of torch's own tutorial: a shared pool, `view`, and in-place activations."""

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(2, 4, 3), nn.Conv2d(4, 6, 2, groups=2, bias=False)
        self.pool = nn.MaxPool2d(2, 2)
        self.fc1, self.fc2 = nn.Linear(24, 64), nn.Linear(64, CLASSES)

    def forward(self, x):
        x = self.pool(F.relu(self.conv1(x), inplace=True))
        x = self.pool(F.relu(self.conv2(x)))
        return self.fc2(self.fc1(x.view(x.size(0), -1)).relu_())


class Reused(nn.Module):
    """A layer called twice, a weight used outside its layer, a bare parameter, an idle layer."""

    def __init__(self):
        super().__init__()
        self.encode, self.twice = nn.Linear(6, 64), nn.Linear(64, 64)
        self.idle, self.head = nn.Linear(2, 2), nn.Linear(6, CLASSES)
        self.alias = self.twice
        self.temperature = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        hidden = self.alias(self.twice(self.encode(x).tanh()).tanh())
        return self.head(hidden @ self.encode.weight) / self.temperature


class Frozen(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 3).requires_grad_(False)
        self.mix = nn.Linear(48, 48)
        self.mix.weight.requires_grad_(False)
        self.head = nn.Linear(48, CLASSES)
        self.head.bias.requires_grad_(False)

    def forward(self, x):
        return self.head(self.mix(F.adaptive_avg_pool2d(self.conv(x), 4).flatten(1)).tanh())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(2, 4, 3, 2, 1), nn.Conv2d(4, 4, 3, padding="same")
        self.norm, self.head = nn.BatchNorm2d(4), nn.Linear(4, CLASSES)

    def forward(self, x):
        x = self.stem(x)
        out = self.norm(self.conv(x))
        out += x
        return self.head(out.tanh().mean(dim=(2, 3)))


class Centring(nn.Module):
    """Mixes rows with no layer that says so, behind a gate that starts shut."""

    def __init__(self):
        super().__init__()
        self.gate, self.head = nn.Parameter(torch.zeros(6)), nn.Linear(6, CLASSES)

    def forward(self, x):
        return self.head(x - self.gate * x.mean(dim=0).detach())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, CLASSES)
        self.register_buffer("rows", torch.tensor(0))
        self.register_buffer("mask", torch.tensor([0, 0, 0, 0, 0, -torch.inf]), persistent=False)

    def forward(self, x):
        if self.training:
            self.rows = self.rows + len(x)
        return self.head((x + self.mask).softmax(dim=1))


class Remembering(nn.Module):
    """Sets itself up from the first batch that it sees, in any mode, as ActNorm does."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, CLASSES)
        self.first = nn.Parameter(torch.zeros(6), requires_grad=False)

    def forward(self, x):
        if not self.first.any():
            self.first.data.copy_(x.mean(dim=0))
        return self.head(x - self.first)


class Attention(nn.Module):
    """Sequence first, with a padding token, and an output layer tied to the embedding."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8, padding_idx=0)
        self.block = nn.TransformerEncoderLayer(8, 2, 64, dropout=0.0)
        self.out = nn.Linear(8, VOCABULARY, bias=False)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        return self.out(self.block(self.embed(tokens.T)).mean(dim=0))[:, :CLASSES]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 4, padding_idx=-1)
        self.lstm = nn.LSTM(4, 5, num_layers=2, batch_first=True, bidirectional=True)
        self.gru, self.head = nn.GRU(10, 5, batch_first=True), nn.Linear(5, CLASSES)

    def forward(self, tokens):
        return self.head(self.gru(self.lstm(self.embed(tokens))[0])[1][0])


def signals():
    return nn.Sequential(
        *(nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.PReLU(4), nn.MaxPool1d(2)),
        *(nn.Linear(3, 32), nn.LayerNorm(32), nn.Flatten(), nn.Linear(128, CLASSES)),
    )


def normalised():
    """Norms that have no rule, on the channels-last output of one that has."""
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, 3), nn.InstanceNorm2d(4, affine=True), nn.Tanh(), nn.Flatten(2)),
        *(nn.Conv1d(4, 2, 3, 3), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(10, CLASSES)),
    )


def parametrised():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(6, 32))
    return nn.Sequential(layer, nn.BatchNorm1d(32), nn.GELU(), nn.Linear(32, CLASSES))


IMAGE = (2, 12, 12)
# factory, input shape, whether the input is tokens, whether its batches may be padded
ZOO = [
    (Tutorial, IMAGE, False, True),
    (Reused, (6,), False, True),
    (Frozen, IMAGE, False, True),
    (Residual, IMAGE, False, False),
    (Centring, (6,), False, False),
    (Counting, (6,), False, False),
    (Attention, (5,), True, True),
    (Recurrent, (5,), True, True),
    (signals, (2, 8), False, True),
    (normalised, IMAGE, False, False),
    (parametrised, (6,), False, False),
]
