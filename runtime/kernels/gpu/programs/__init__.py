"""The code that runs on the GPU. Upper-case arguments are constants of a compiled program.

All arithmetic but a dot product's is in fp32. A program that takes `jobs`, a tuple of `COUNT` named
tuples, does the work of as many launches.
"""
