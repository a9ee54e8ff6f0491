"""The batched engine: a chunk of clients, stacked, as one tensor program."""
