"""How the ranks of a tensor-parallel group exchange rows of matrices."""
