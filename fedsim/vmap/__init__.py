"""Running many copies of a model as one tensor program.

Each copy has its own parameters and inputs: a client's, or one microbatch's under ghost clipping.
`torch.func.vmap` runs the model's own `forward` for all copies at once, which makes any layer
right. Rules replace the few torch functions for which vmap is slow, wrong or missing.
"""
