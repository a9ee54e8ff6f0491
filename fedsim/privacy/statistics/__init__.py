"""What a private run releases beside its models: a table's scales, and the last model's scores.

queries    a site's half: from its rows to a vector of stated sensitivity, and its noise
moments    the server's half for counts, means and deviations, which needs no bounds
scores     what is measured of a held-out row, and the server's half for scores
sites      the seam between the halves, and the sites of a simulation
budget     what a run plans to release, at what noise, and the words for it

Each query is one step of the Gaussian mechanism at a sample rate of 1.
"""
