"""Statistics of a model's weights, biases and gradients, overall or for one layer.

Each function returns a dict with keys like `model/fc1/W/grad/mean`. What is missing is NaN.
"""

from fedsim.learning.statistics import (
    as_statistics,
    bias_gradient_statistics,
    bias_statistics,
    parameter_statistics,
    sparsity,
    weight_gradient_statistics,
    weight_statistics,
)

__all__ = [
    "as_statistics",
    "bias_gradient_statistics",
    "bias_statistics",
    "parameter_statistics",
    "sparsity",
    "weight_gradient_statistics",
    "weight_statistics",
]
