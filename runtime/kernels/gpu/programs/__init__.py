"""The code that runs on the GPU. Upper-case arguments are constants of a compiled program.

Every loop has a constant bound, and all arithmetic but a dot product's is in fp32.
"""
