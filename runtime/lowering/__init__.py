"""How a product with a weight becomes lorapass's ops: written once, for graphs and for eager calls.

A lowering takes a `Builder` and works on its values. Under `EagerBuilder` those are tensors, and
each step computes. Under the passes' `GraphBuilder` they are nodes, and each step inserts one.
"""
