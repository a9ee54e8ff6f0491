"""Data sources, and their division among clients."""
