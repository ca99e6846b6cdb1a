"""The ops: ordinary JAX functions that quiree's compiler gives tuned kernels."""

from quiree.runtime.errors import needs_extra

with needs_extra("compile", "quiree.ops"):
    from quiree.ops.affine import affine_linear
    from quiree.ops.dense import linear

__all__ = ["affine_linear", "linear"]
