"""The `[model]` table."""

from pydantic import ConfigDict

from fedsim.experiment.sections import Named


class ModelSettings(Named):
    model_config = ConfigDict(extra="allow")

    name: str = "mlp"
    """`linear`, `mlp`, `lenet`, `tanh-cnn`, or `file.py:function`. Other keys go to its factory."""
