"""Clipping, noise, sampling and accounting, and the mechanisms that join them."""
