"""Differential privacy.

mechanism, *_level    an object for each level, which owns its sampling, noise and budget
accounting            from steps to epsilon, and from epsilon to noise; it keeps no count
ledger                the count: the steps that a run has been charged, on disk
tally                 diagnostics of clipping, which epsilon does not cover
chance                seeded or secure randomness
guarantee, refusals   what a run may claim, and the models for which it could not
clipping, optimizer   one DP-SGD step
one_pass              that step's clipped sum from one backward pass, by way of
                      taps, patches, gradients and norms
"""
