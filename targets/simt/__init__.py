"""Kernels for GPUs, in threads and workgroup memory. None assumes a subgroup size."""
