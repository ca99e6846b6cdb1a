"""A block of your own: quiree's ops and plain JAX in one function, compiled and checked on every target."""

import jax
import jax.numpy as jnp
import numpy as np

import quiree
from quiree import ops
from quiree.testing import assert_parity


def mlp(x, norm, gate, up, down):
    """The compiler fuses the norm with the gate, and the last linear with the residual."""
    h = ops.rms_norm(x, norm, eps=1e-5)
    h = jax.nn.silu(ops.affine_linear(h, gate)) * ops.affine_linear(h, up)
    return 30 * jnp.tanh((x + ops.affine_linear(h, down)) / 30)


random = np.random.default_rng(0)
x, norm = random.standard_normal((2, 128), np.float32), np.ones(128, np.float32)
weights = [
    quiree.quantize_affine(random.standard_normal(shape, np.float32) / 12, bits=4)
    for shape in ((256, 128), (256, 128), (128, 256))
]

# Raises if a target that runs here disagrees with JAX, or with another target.
for row in assert_parity(mlp, x, norm, *weights).rows:
    print(f"{row.target}: {row.status}; {row.reason or f'NMSE {row.nmse:.0e}'}")

fast = quiree.jit(mlp, target="cpu")
resident = fast.put(weights)  # Repacked for the kernels, once.
np.testing.assert_allclose(np.asarray(fast(x, norm, *resident)), mlp(x, norm, *weights), atol=2e-3)
