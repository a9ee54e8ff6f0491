"""Optimiser configurations, and the arithmetic of their steps."""
