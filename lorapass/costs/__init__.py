"""The cost model: memory, work and time of a step, from the rewritten graph alone.

values    the sizes of a graph's tensors, for one batch shape on one rank
ops       the table of what each op saves, borrows and computes
blocks    liveness: each attention and each MLP as a few numbers
holdings  the weights and adapters that each rank keeps
devices   processors and links, and what work and collectives take on them
schedule  the order of a pipeline's passes, and their timeline
memory    a rank's peak under that order, and how much to recompute
estimate  all of these for one plan
room      how much memory there is
"""
