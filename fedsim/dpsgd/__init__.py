"""DP-SGD on one model (Abadi et al., arXiv 1607.00133). It keeps no account: `privacy` does.

optimizer         one step, and the private optimiser
ghost_clipping    that step's clipped sum from one backward pass, with ghost_hooks and norms
steps             a client's batches and noise for one round
noise             seeded or secure randomness
statistics        diagnostics of clipping, which epsilon does not cover
refusals          the models whose examples cannot be clipped one by one
"""
