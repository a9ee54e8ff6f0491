"""Where the canaries go. Each is one unit of its level, and a fair coin decides it.

level    a canary is            heads          tails
sample   a row of a client      pushes         has no gradient, as if removed from a public size
client   a client with one row  pushes         the client is empty
local    a client with one row  pushes up      pushes down

With persons, a canary at the sample level is a person, all of whose rows push. If real persons are
at several clients, so is every canary.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedsim.audit.canary_gradients import marked, on_own_inputs
from fedsim.data.examples import Moment, at
from fedsim.data.federation import ClientData, Indices, Runs
from fedsim.data.persons import most_clients
from fedsim.inputs import Inputs
from fedsim.tensors import sent

_MOST_APART = 4  # rows, for each canary
_PERSON_ROWS = 3  # were they clipped one by one, a canary would push three times as far
_MOST_HOMES = 4  # the audit takes as many times as long


@dataclass(frozen=True)
class Planting:
    """The clients are a whole multiple of the experiment's, so that no sampling rate changes."""

    multiple: int
    sizes: Indices  # of each client
    owners: Indices  # each canary's client, ascending
    rows: Indices  # each canary's row, ascending, among all clients' rows end to end
    signs: np.ndarray  # of each canary's push
    alternates: bool = True  # whether every push turns round in each round
    homes: int = 1  # the clients that hold each person. `owners` and `rows` give the first

    def direction(self, round: int) -> int:
        return -1 if self.alternates and round % 2 == 0 else 1

    def repeated(self, homes: int) -> "Planting":
        """With so many copies of every client, which all hold the same persons."""
        sizes = np.tile(self.sizes, homes)
        return replace(self, multiple=self.multiple * homes, sizes=sizes, homes=homes)

    def cells_of(self, client: int) -> slice:
        first = client % (len(self.sizes) // self.homes)
        return slice(*np.searchsorted(self.owners, [first, first + 1]))

    @cached_property
    def units(self) -> int:
        """Rows or persons, each counted once."""
        return int(self.sizes.sum()) // self.homes


def homes_of(real: ClientData) -> int:
    """At how many clients a canary is. The plan is not asked, as it may have overlooked some."""
    if real.persons is None:
        return 1
    return min(most_clients(real.owners, real.persons[real.owned_rows]), _MOST_HOMES)


def canary_count(level: str, rounds: int) -> int:
    """More find smaller faults, and take longer. Local noise is drawn for every one of them."""
    if level == "sample":
        return 16384 if rounds <= 20 else 4096
    return 2048


def plant(level: str, sizes: Indices, coins: np.ndarray, microbatch_size: int) -> Planting:
    count = len(coins)
    if level == "sample":
        # Canaries that meet in a microbatch share its clip, so keep them apart.
        multiple = math.ceil(count * min(microbatch_size, _MOST_APART) / sizes.sum())
        sizes = np.tile(sizes, multiple)
        rows = np.arange(count) * sizes.sum() // count
        owners = np.searchsorted(sizes.cumsum(), rows, side="right")
        return Planting(multiple, sizes, owners, rows, coins.astype(float))

    # The last clients are canaries. Those between the real ones and them are empty.
    multiple = 1 if len(sizes) >= 2 * count else 1 + math.ceil(count / len(sizes))
    sizes = np.pad(sizes, (0, (multiple - 1) * len(sizes)))
    owners = np.arange(len(sizes) - count, len(sizes))
    sizes[owners] = coins if level == "client" else 1
    rows = sizes.cumsum()[owners] - sizes[owners]
    return Planting(multiple, sizes, owners, rows, np.where(coins, 1.0, -1.0))


def planted_data(
    real: ClientData, planting: Planting, push: float, dtype: torch.dtype
) -> ClientData:
    copies = 1 if real.persons is None else _PERSON_ROWS
    offsets = np.concatenate([[0], planting.sizes.cumsum()]) * copies
    examples = _Planted(real, planting, push, dtype, copies)
    persons = None if real.persons is None else np.arange(len(examples)) // copies % planting.units
    weights = None
    if real.weights is not None:
        sources, cells = examples.look_up(np.arange(len(examples)))
        weights = torch.where(cells < 0, real.weights[sources], 1)
    augment = real.augment and partial(on_own_inputs, real.augment)
    return ClientData(
        examples, Runs(offsets[:-1], offsets), offsets, weights, augment, persons=persons
    )


@dataclass(frozen=True)
class _Planted:
    """The real rows, over and over. A canary is the first of them, with a mark."""

    real: ClientData
    planting: Planting
    push: float
    dtype: torch.dtype
    copies: int  # of each row
    labels = None

    def __len__(self) -> int:
        return int(self.planting.sizes.sum()) * self.copies

    @property
    def device(self) -> torch.device:
        return self.real.device

    @property
    def longest(self) -> int | None:
        return self.real.longest

    def look_up(self, rows: Indices) -> tuple[Tensor, Tensor]:
        """Each row's real example, and its cell or -1."""
        rows = rows // self.copies % self.planting.units
        # An empty client's row number is the next canary's too, so take the last that has it.
        cells = np.searchsorted(self.planting.rows, rows, side="right") - 1
        cells[self.planting.rows[cells] != rows] = -1
        sources = self.real.rows[np.where(cells < 0, rows % self.real.offsets[-1], 0)]
        return self.real.placed(sources), sent(cells, self.device)

    def at(self, moment: Moment) -> "_Planted":
        real = replace(self.real, examples=at(self.real.examples, moment))
        return replace(self, real=real, push=abs(self.push) * self.planting.direction(moment[1]))

    def take(self, rows: Tensor) -> tuple[Inputs, Tensor]:
        sources, cells = self.look_up(rows.cpu().numpy())
        x, y = self.real.examples.take(sources)
        signs = sent(self.planting.signs, self.device, self.dtype)
        return marked(x, cells, self.push * signs[cells], len(signs)), y

    def to(self, device: torch.device) -> "_Planted":
        return replace(self, real=replace(self.real, examples=self.real.examples.to(device)))

    def widened(self) -> "_Planted":
        return self  # it is made in the model's type

    def digest(self) -> bytes:
        return self.real.examples.digest() + self.planting.signs.tobytes()
