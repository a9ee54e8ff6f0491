"""A privacy plan for each level, and the accounting behind it. DP-SGD's step is in `dpsgd`.

plan                  what a run asks of any plan; by itself, the plan of no privacy
mechanism, *_level    each level's sampler, transforms, aggregator, noise and budget
secure_aggregation    what it promises and refuses; shared_noise is the sample level under it
statistics            noised scales and scores, charged to the same accounts
planning              from the `[privacy]` table to a plan
restrictions          what each level refuses to run
accounting            from steps to epsilon, and from epsilon to noise; it keeps no count
ledger                the count: the steps that a run has been charged, on disk
guarantee             what a run may claim, in plain words
"""
