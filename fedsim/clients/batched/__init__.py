"""The batched engine: a chunk of clients as one tensor program, a lane for each client."""
