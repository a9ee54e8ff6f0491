"""Differential privacy.

mechanism, *_level    an object for each level, which owns its sampling, noise and budget
accounting            from steps to epsilon, and from epsilon to noise; it keeps no count
ledger                the count: the steps that a run has been charged, on disk
statistics                 diagnostics of clipping, which epsilon does not cover
chance                seeded or secure randomness
guarantee, refusals   what a run may claim, and the models for which it could not
dp_sgd                one DP-SGD step, and the private optimiser
ghost_clipping        that step's clipped sum from one backward pass, with ghost_hooks and norms
"""
