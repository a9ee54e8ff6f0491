"""The `[model]` table."""

from pydantic import ConfigDict

from fedsim.experiment.sections import Named


class ModelSettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str = "mlp"
    """A built-in model, or `file.py:function`. Keys not listed here go to its factory."""
    loss: str | None = None
    """`file.py:function`, with a loss for each example. By default, the one that suits the task."""
    metric: str | None = None
    """`file.py:function`, with a value for each example. Its mean is reported as `test_metric`."""
