"""Kernels that one source gives to both CPUs and GPUs."""
