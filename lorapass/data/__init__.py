"""From a data file to batches, one stage per module.

sources ──► formats ──► layouts ──► chat ──► tokenizing ──► examples ──► batches
files       records     rows        text and tokens and     cut, and     padded
                                    spans    labels         on disk      tensors

`rows` runs the first three. Only `batches` imports torch, so a broken file is refused at once.
"""
