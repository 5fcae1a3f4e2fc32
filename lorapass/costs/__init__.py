"""The cost model: memory, work and time of a step, from the rewritten graph alone.

values        the sizes of a graph's tensors, for one batch shape on one rank
ops           what each op saves, borrows and computes, by its cost rule
liveness      each attention and each MLP, a block, as a few numbers
weight_bytes  the weights and adapters that each rank keeps
hardware      processors and links, and what work and collectives take on them
schedule      the order of a pipeline's forward and backward passes, and their timeline
memory        a rank's peak under that order, and how much to recompute
estimate      all of these for one plan
free_memory   how much memory there is
"""
