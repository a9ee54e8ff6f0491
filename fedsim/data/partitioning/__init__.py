"""Partitioning a source among clients, and holding rows out. `split.federate` does both."""
