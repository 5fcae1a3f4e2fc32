"""The kernel for GPUs: Triton programs around cuBLAS. Importing its modules needs Triton."""
