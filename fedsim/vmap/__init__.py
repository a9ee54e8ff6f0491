"""Running many copies of a model as one tensor program.

A lane is one copy, with its own parameters and inputs. `torch.func.vmap` runs the model's own
`forward` for all lanes at once, which makes any layer right. Rules replace the few torch
functions for which vmap is slow, wrong or missing.
"""
