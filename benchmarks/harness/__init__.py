"""What the benchmarks share.

`measurement` runs contenders, each a `learner` in a process of its own, on one of `workloads`.
`comparison` and `report` print the results. The other modules are contenders, and what they need.
"""
