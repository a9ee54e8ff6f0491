"""The `[model]` table."""

from pydantic import ConfigDict

from fedsim.experiment.sections import Named


class ModelSettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str = "mlp"
    """The model's factory. Keys not listed here go to it."""
    loss: str | None = None
    """Gives a loss for each example. By default, the one that suits the task."""
    metric: str | None = None
    """Gives a value for each example. Its mean is reported as `test_metric`."""
