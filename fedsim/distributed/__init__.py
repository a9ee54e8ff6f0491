"""One run on many processes, as torchrun starts them.

Rank 0 is the server, and the only one that writes. Every rank trains a share of each cohort.
"""
