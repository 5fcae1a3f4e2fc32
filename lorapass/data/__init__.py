"""From a data file to batches, one stage per module.

sources ──► formats ──► records ──► chat ──► tokenizing ──► examples ──► batches
files       values      rows        text and tokens and     fitted, and  padded
                                    spans    labels         on disk      tensors

`rows` runs the first three. Only `batches` imports torch, so a broken file is refused at once.
`chat` escapes `markers`, finds the `rewrites` that the `template` needs (`fitting`), hands it the
`reasoning`, and reads the `answers` off its text.
"""
