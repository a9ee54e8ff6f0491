import io

import pandas as pd

TABLE = {"source": "old.csv", "label": "ill", "client_column": "site"}


def table(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def probabilities(text):
    return table(text).filter(like="probability/").to_numpy()
