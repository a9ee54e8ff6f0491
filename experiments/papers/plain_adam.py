"""FedAdam as Reddi et al. (arXiv 2003.00295) and FLamby have it: with no bias correction."""

import math
from typing import Any

from flwr.serverapp.strategy import FedAdam


class PlainAdam(FedAdam):
    """Undoes Flower's correction, which makes the steps of a short run about six times smaller."""

    def __init__(self, eta: float, beta_1: float, beta_2: float, tau: float) -> None:
        super().__init__(eta=eta, beta_1=beta_1, beta_2=beta_2, tau=tau)
        self.plain_eta = eta

    def aggregate_train(self, server_round: int, replies: Any) -> Any:
        step = server_round + 1
        self.eta = self.plain_eta * (1 - self.beta_1**step) / math.sqrt(1 - self.beta_2**step)
        return super().aggregate_train(server_round, replies)
