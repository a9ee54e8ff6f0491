"""The one draw of Synthetic(0.5, 0.5) that pFedMe's authors use: numpy's seed 0, in their order.

Accuracy moves by several points from one draw to another, so the source `synthetic` will not do.
"""

import numpy as np
import torch
from torch.utils.data import TensorDataset

CLIENTS, FEATURES, CLASSES, SPREAD = 100, 60, 10, 0.5


def clients() -> list[TensorDataset]:
    draw = np.random.RandomState(0)
    sizes = 5 * (50 + draw.lognormal(4, 2, CLIENTS).astype(int))
    rule_means, input_means = draw.normal(0, SPREAD, (2, CLIENTS))
    centres = draw.normal(input_means[:, None], 1, (CLIENTS, FEATURES))
    covariance = np.diag(np.arange(1, FEATURES + 1) ** -1.2)
    made = []
    for size, rule_mean, centre in zip(sizes, rule_means, centres, strict=True):
        rule = draw.normal(rule_mean, 1, (FEATURES + 1, CLASSES))  # its last row is the bias
        x = draw.multivariate_normal(centre, covariance, size)
        y = (x @ rule[:-1] + rule[-1]).argmax(axis=1)
        made.append(TensorDataset(torch.from_numpy(x).float(), torch.from_numpy(y)))
    return made
