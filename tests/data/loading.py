from pathlib import Path

import torch

from fedsim.experiment.settings import DataSettings
from fedsim.preparation.data import load_federation
from fedsim.preparation.objects import Objects


def load(source, seed=0, **settings):
    """The federation of a name, a path or data sets."""
    is_named = isinstance(source, str | Path)
    settings |= {"source": source} if is_named else {}
    data = DataSettings(**{k: str(v) if isinstance(v, Path) else v for k, v in settings.items()})
    objects = Objects(clients=None if is_named else source)
    return load_federation(data, objects, seed, torch.device("cpu"))[0]


def own_rows(data, client):
    return data.read(data.rows_of(client))


def all_rows(data):
    """In the order of the source."""
    return data.examples.take(torch.from_numpy(data.rows[:]).sort().values)
