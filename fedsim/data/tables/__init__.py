"""Tables: CSV, TSV, Excel and Parquet files. pandas is imported only once one is read.

`loader` takes these steps in turn, as the keys in `settings` say.

| step | start at | with |
| --- | --- | --- |
| find the files | files | limits |
| read each as a `Table` of cells | formats | delimited, layout, parser, table |
| name the columns, and give each a role | columns | categories |
| read cells as their types | column_types | values |
| learn or take a `Schema`, and encode | features | schema |
| say what was done | summary | |

`suggestions` guesses the label and the client column for `fedsim init`.
"""
