"""Clients whose rows are their own mix of three labelling rules, after Marfoq et al."""

import numpy as np
import torch
from torch.utils.data import TensorDataset

CLIENTS, ROWS, FEATURES, CLASSES, RULES = 40, 300, 10, 4, 3


def planted() -> tuple[np.ndarray, np.ndarray]:
    """Each rule's weights, and each client's shares of the rules."""
    generator = np.random.default_rng(0)
    rules = generator.normal(size=(RULES, CLASSES, FEATURES))
    return rules, generator.dirichlet([0.4] * RULES, size=CLIENTS)


def clients() -> list[TensorDataset]:
    (rules, shares), generator, made = planted(), np.random.default_rng(1), []
    for own in shares:
        x = generator.normal(size=(ROWS, FEATURES))
        scores = np.einsum("rcf,rf->rc", rules[generator.choice(RULES, ROWS, p=own)], x)
        y = (scores + generator.gumbel(size=scores.shape)).argmax(axis=1)
        made.append(TensorDataset(torch.tensor(x, dtype=torch.float32), torch.tensor(y)))
    return made
