"""Hooks, and the built-in callbacks."""
