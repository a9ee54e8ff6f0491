"""A site's side.

`deploy client` is `join`, which keeps a `supernode` up and hands its messages to the `worker`. That
holds one `run` prepared, under the site's `policy` and with only the code that has its `approval`.
"""
