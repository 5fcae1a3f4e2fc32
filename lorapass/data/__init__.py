"""Turns data files into batches, one stage per module.

sources ──► readers ──► layouts ──► tokenizing ──► examples ──► batches
files       records     rows        tokens and     cut to       padded
                                    labels         length       tensors

`rows` runs the first three, and `tokenizing` renders each row with `lorapass.chat`. Only `batches`
imports torch, so a broken file is refused at once.
"""
