"""A user's torch data sets. `datasets` makes a source of them."""
