"""Tables: CSV, TSV, Excel and Parquet files. pandas is imported only once one is read."""

from typing import TYPE_CHECKING

from fedsim.data.source import Source
from fedsim.data.tables.files import is_table

if TYPE_CHECKING:
    from fedsim.experiment.tables import TableSettings

__all__ = ["is_table", "load_table"]


def load_table(source: str, settings: "TableSettings") -> Source:
    from fedsim.data.tables.loading import load

    return load(source, settings)
