"""Runs a bundle with the base install alone, which has neither JAX nor a compiler.

Compile it on any machine, copy the folder, and give this program its path and, if you like, a target:

    quiree compile affine_linear tokens=1,4 k=128 n=9 dtype=f32 -t cpu -t vulkan -t cuda -o projection
    python deploy.py projection
"""

import sys

import numpy as np

import quiree

module = quiree.load(*sys.argv[1:])  # With no target, the best one here.

random = np.random.default_rng(0)
weight = quiree.quantize_affine(random.standard_normal((9, 128), np.float32), bits=4, group_size=64)
codes = np.stack([weight.packed >> shift & 15 for shift in range(0, 32, 4)], -1).reshape(9, 128)
matrix = codes * weight.scales.repeat(64, -1) + weight.offsets.repeat(64, -1)

# The arguments are checked once. Each run then reads x as it is, and allocates nothing.
x = np.zeros((3, 128), np.float32)
run = module.affine_linear.prepare(x, module.put(weight))
for _ in range(5):
    x[:] = random.standard_normal(x.shape)
    np.testing.assert_allclose(np.asarray(run()), x @ matrix.T, atol=5e-3)
print(f"5 runs on {module.target} match NumPy")
