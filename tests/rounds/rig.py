"""A server and seven simulated clients, with no run folder."""

import numpy as np
import torch
from torch import nn

from fedsim import Learner
from fedsim.clients.methods.server_side import ServerSide
from fedsim.clients.task import Recipe
from fedsim.learning.state import ModelState
from fedsim.optim import SGDConfig
from fedsim.privacy.plan import PrivacyPlan
from fedsim.rounds import strategies
from fedsim.rounds.backends import EngineBackend
from fedsim.rounds.messages import standalone_flower
from fedsim.rounds.samplers import UniformSampler
from fedsim.rounds.server import Server
from fedsim.rounds.strategy_adapter import StrategyAdapter
from tests.support import CLASSES, CRITERION, client_data, make_engine, small_mlp, train_all


def with_batch_norm():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, CLASSES))


class WatchedAdapter(StrategyAdapter):
    replies = 0

    def step(self, round, start, mean, each):
        self.replies = len(each.clients) if each else 1
        return super().step(round, start, mean, each)


class Rig:
    recipe = Recipe(SGDConfig(0.1), batch_size=4)

    def __init__(
        self,
        strategy="FedAvg",
        options=None,
        *,
        engine="batched",
        merge=None,
        factory=small_mlp,
        sizes=(8, 8, 12, 6, 15, 8, 9),
        dtype=torch.float64,
        cohort=None,
    ):
        torch.manual_seed(0)
        self.model, self.data = factory().to(dtype), client_data(sizes, dtype=dtype)
        cohort = cohort or len(sizes)
        make = strategies.BUILT_IN.get(strategy, strategy)
        strategy, _ = strategies.build_strategy(make, options or {}, cohort, 0.1)
        engine = make_engine(engine, self.model, self.data, self.recipe)
        self.adapter = WatchedAdapter(strategy)
        if merge is False:  # so Flower's own class gets a reply from each client
            self.adapter.needs_only_mean = False
            strategy.train_metrics_aggr_fn = lambda *_: None  # which rules out any shortcut
        privacy = PrivacyPlan(UniformSampler(1, len(sizes), cohort), self.data.sizes)
        self.server = Server(
            learner=Learner(self.model, CRITERION, None, "cpu", None),
            state=ModelState.of(self.model),
            sampler=privacy.sampler,
            backend=EngineBackend(engine, self.recipe, self.data.sizes, seed=1),
            strategy=self.adapter,
            privacy=privacy,
            method=ServerSide(),
            rounds_trained=np.zeros(len(sizes), int),
            seed=1,
        )

    def play(self, rounds, first=1):
        with standalone_flower():
            return [self.server.run_round(number) for number in range(first, first + rounds)]

    def raw_results(self, mu=0.0):
        """What the loop engine makes of the coming first round."""
        recipe = Recipe(self.recipe.optimizer, self.recipe.batch_size, proximal_mu=mu)
        engine = make_engine("loop", self.model, self.data, recipe)
        return train_all(engine, self.model, self.data, recipe)

    def client_results(self, mu=0.0):
        results = self.raw_results(mu).values()
        return tuple(np.stack([r[key] for r in results]) for key in ("update", "loss"))

    def state_dict(self):
        return self.server.learner.model.state_dict()
