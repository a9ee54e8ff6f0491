"""From files, or a user's data sets, to rows that clients own.

A reader makes a `Source`, and `division` makes a `Federation` of it, which is all that the rest
of fedsim sees. `simulation/loading.py` picks the reader.

| job | where |
| --- | --- |
| what the engines see | federation, examples, on_demand, augment |
| the readers | builtin, tables, files, torch_sets |
| shared by the readers | source, checks, paths, description, wording |
"""
