"""Hooks, the loops that call them, and the built-in callbacks."""
