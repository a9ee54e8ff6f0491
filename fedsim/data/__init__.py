"""Sources of data, and their division among clients."""
