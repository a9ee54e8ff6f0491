"""The keys of `[data]` that say how to read a table."""

from fedsim.experiment.sections import Section


class TableSettings(Section):
    test: str | None = None
    """A separate test set, of the same kind as the source."""
    validation: str | None = None
    """A separate validation set. Under privacy, only such a one may pick the model."""
