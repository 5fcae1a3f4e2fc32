"""From a data file to batches, one stage per module.

jsonl ──► rows ──► chat ──► examples ──► batches
records   layouts  text and tokens and   padded
                   spans    labels       tensors

Only `batches` imports torch, so that a broken file is refused at once.
"""
