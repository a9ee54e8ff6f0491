"""A site's side.

`deploy client` is `joining`, which keeps a `supernode` up. For each message, Flower runs
`answering` in a process of its own, under the site's `terms`.
"""
