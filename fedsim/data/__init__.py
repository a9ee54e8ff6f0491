"""From files, or a user's data sets, to rows that clients own.

A reader makes a `Source`, and `partitioning` makes a `Federation` of it, which is all that the rest
of fedsim sees. `preparation/data.py` picks the reader.

| job | where |
| --- | --- |
| what the engines see | federation, examples, augmentation, token_ids |
| the readers | builtin, tables, files, torch_datasets |
| kept between a comparison's runs | cache |
| shared by the readers | source, checks, paths, rules |
"""
