"""From files, or a user's data sets, to rows that clients own.

A reader makes a `Source`, and `split.federate` makes a `Federation` of it, which is all that the
rest of fedsim sees. `simulation/loading.py` picks the reader.

| job | start at | with |
| --- | --- | --- |
| what the engines see | federation | examples, on_demand, augment |
| dividing among clients | split | partitions, flower_partitions, population |
| built-in sources | sources | mnist, idx, cifar, synthetic, download |
| CSV, Excel and Parquet | tables | |
| other files | layouts | arrays, images, leaf, parts |
| torch data sets | datasets | functions, items, lazy |
| shared by the readers | source | checks, paths, description, wording |
"""
