"""Dividing a source among clients. `split.federate` does it."""
