"""`fedsim.load_data`: the clients' data as a run would split it, with no training."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path

import pandas as pd
import torch
from matplotlib.axes import Axes
from torch.utils.data import Dataset

from fedsim.data.federation import Federation
from fedsim.data.torch_datasets.views import Split
from fedsim.errors import counted
from fedsim.experiment import Experiment
from fedsim.preparation.data import load_federation
from fedsim.preparation.objects import Objects
from fedsim.preparation.setup import rules_for
from fedsim.results.display import html_table
from fedsim.results.report.holdings import holdings, holdings_chart, holdings_table
from fedsim.simulation.api import named_experiment
from fedsim.terminal import showing_notices


class Data:
    """Each split is a torch data set of `(input, label)`, and has one for each of its `clients`."""

    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self.train = Split(federation.train)
        self.validation = Split(federation.validation) if federation.validation else None
        self.test = Split(federation.test) if federation.test else None
        self.clients = self.train.clients
        self.classes = federation.target.classes  # the name of each label

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row per client, with its count of rows in each split and under each `class/{name}`."""
        return holdings(self._federation)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Who holds which classes or, where rows have none, how many rows."""
        return holdings_chart(self.table).show(ax)

    def __repr__(self) -> str:
        splits = {"training": self.train, "validation": self.validation, "test": self.test}
        rows = [counted(len(rows), f"{name} row") for name, rows in splits.items() if rows]
        return f"Data({counted(len(self.clients), 'client')}, {', '.join(rows)})"

    def _repr_html_(self) -> str:
        table = holdings_table(self.table)
        return html_table(repr(self), table.columns, table.rows)


def load_data(
    experiment: Experiment | Path | str | None = None,
    *,
    clients: Sequence[Dataset] | None = None,
    test: Dataset | None = None,
    verbose: bool = True,
) -> Data:
    """The rows that `fedsim.simulate` would train and score on, given the same arguments.

    They are on the CPU, encoded and scaled, and not augmented.

    Raises:
        ValueError: The input cannot be used.
    """
    experiment, _ = named_experiment(experiment)
    objects = Objects(clients=clients, test=test, data_rules=rules_for(experiment))
    with showing_notices() if verbose else nullcontext():
        federation, _ = load_federation(
            experiment.data, objects, experiment.seed, torch.device("cpu")
        )
    return Data(federation)
