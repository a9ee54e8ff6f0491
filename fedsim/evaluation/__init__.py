"""Metrics, and scoring a model on held-out rows."""
