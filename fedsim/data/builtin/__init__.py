"""The built-in sources. `sources` has them by name."""
