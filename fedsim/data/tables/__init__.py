"""Tables: CSV, TSV, Excel and Parquet files. pandas is imported only once one is read.

`loading` takes these steps in turn, and `new_rows` and `guessing` take some of them.

| step | start at | with |
| --- | --- | --- |
| find the files | files | limits |
| read each as a `Table` of cells | formats | workbook, delimited, layout, lines, parsing |
| name the columns, and give each a role | roles | columns, spelling |
| read cells as their types | rows | kinds, numbers, dates |
| learn or take a `Schema`, and encode | features | labels, categories, schema |
| say what was done | telling | record |
"""

from typing import TYPE_CHECKING

from fedsim.data.source import Source
from fedsim.data.tables.files import is_table

if TYPE_CHECKING:
    from fedsim.experiment.tables import TableSettings

__all__ = ["is_table", "load_table"]


def load_table(source: str, settings: "TableSettings", by_cell: bool = False) -> Source:
    """With `by_cell` and a schema, the settings say how cells are written, and no cell does."""
    from fedsim.data.tables.loading import load

    return load(source, settings, by_cell)
