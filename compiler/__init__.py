"""Traces JAX functions, chooses kernels for each target, and has IREE compile them into bundles."""

from quiree.runtime.errors import needs_extra

with needs_extra("compile", "compiling"):
    import iree.compiler  # noqa: F401
    import jax  # noqa: F401
