"""Seeded random arrays. A bundle stores the recipe of one in place of its bytes."""

import msgspec
import numpy as np

from quiree.runtime.dtypes import HostArray, is_float
from quiree.runtime.trees import Tensor

_CHUNK = 1 << 20


class Sample(msgspec.Struct, frozen=True, tag="sample"):
    """An array uniform on `[low, high)`, rounded to its dtype."""

    tensor: Tensor
    low: float
    high: float
    seed: int

    def make(self) -> HostArray:
        # NumPy promises a stable stream from a bit generator, but not from its distributions.
        source = np.random.PCG64(self.seed)
        flat = np.empty(self.tensor.size, self.tensor.dtype)
        for start in range(0, flat.size, _CHUNK):
            part = flat[start : start + _CHUNK]
            words = source.random_raw((part.size + 1) // 2).view(np.uint32)[: part.size]
            values = words * ((self.high - self.low) / 2**32) + self.low
            part[:] = values.astype(np.float32) if is_float(flat.dtype) else np.floor(values)
        return flat.reshape(self.tensor.shape)
