"""The torch.fx front end: modules from `symbolic_trace`, `torch.export` and `unflatten`.

Each is rewritten, once, into a module that behaves like a hand-written one: it calls torch-level
ops and `nn.Linear` layers, follows `train()` and `to()`, and can be copied. From there on it takes
the same path as any model, so nothing outside this package knows of aten ops.
"""
