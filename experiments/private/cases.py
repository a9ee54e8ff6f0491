"""What is tuned, where each search starts, and the experiment file of a setting."""

from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent
CLIENTS = {"sample": 10, "client": 6000}
IMAGES = 60_000


@dataclass(frozen=True)
class Case:
    """Every round is one step of gradient descent, with momentum at the server."""

    model: str
    level: str
    epsilon: int
    rounds: int
    clip: float
    # How far the weights would move if every gradient were clipped and all pointed one way.
    # It stands in for the rate, so that a change of clip keeps the length of a step.
    distance: float
    share: float = 0.1  # of the images, in a round
    momentum: float = 0.9

    @property
    def name(self) -> str:
        return f"{self.model}/{self.level}_epsilon_{self.epsilon}"

    @property
    def path(self) -> Path:
        return FOLDER / f"{self.name}.toml"

    @property
    def rate(self) -> float:
        return float(f"{self.distance * (1 - self.momentum) / self.rounds / self.clip:.2g}")

    def to_toml(self) -> str:
        clients = CLIENTS[self.level]
        batch_size, cohort = IMAGES // clients, clients
        if self.level == "sample":
            batch_size = round(self.share * batch_size)
        else:
            cohort = round(self.share * cohort)
        name = "../model.py:linear_on_edges" if self.model == "edges" else self.model
        return f"""\
# Written by the search in the folder above. See docs/defaults.md.
rounds = {self.rounds}

[data]
source = "fashion-mnist"
clients = {clients}
partition = "iid"

[model]
name = "{name}"

[client]
steps = 1
batch_size = {batch_size}
optimizer = {{ name = "sgd", lr = 1.0 }}   # so that the update is the gradient

[server]
clients_per_round = {cohort}
optimizer = {{ name = "sgd", lr = {self.rate}, momentum = {self.momentum} }}
evaluate_every = 50

[privacy]
level = "{self.level}"
epsilon = {self.epsilon:.1f}
delta = 1e-5
clip = {self.clip}
"""


STARTS = [
    Case("edges", "sample", 1, rounds=100, clip=6.0, distance=450),
    Case("edges", "sample", 3, rounds=150, clip=6.0, distance=1100),
    Case("edges", "sample", 8, rounds=150, clip=6.0, distance=2200),
    Case("edges", "client", 1, rounds=100, clip=0.6, distance=140),
    Case("edges", "client", 3, rounds=150, clip=0.6, distance=400),
    Case("edges", "client", 8, rounds=150, clip=0.6, distance=700),
    Case("linear", "sample", 1, rounds=200, clip=4.0, distance=1000, share=0.05),
    Case("linear", "sample", 3, rounds=200, clip=4.0, distance=2400, share=0.05),
    Case("linear", "sample", 8, rounds=200, clip=4.0, distance=4000, share=0.05, momentum=0.95),
    Case("linear", "client", 1, rounds=200, clip=0.4, distance=280, share=0.05, momentum=0.95),
    Case("linear", "client", 3, rounds=200, clip=0.4, distance=640, share=0.05, momentum=0.95),
    Case("linear", "client", 8, rounds=200, clip=0.4, distance=960, share=0.05, momentum=0.95),
    Case("tanh-cnn", "sample", 3, rounds=200, clip=1.0, distance=1000, share=0.05),
]

# The settings that are searched for each model, in order, and the factor of a move.
MOVES = {
    "edges": {"distance": 2, "clip": 4},
    "linear": {"distance": 2},
    "tanh-cnn": {"distance": 2},
}
