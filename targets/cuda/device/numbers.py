"""Small operations that the kernels share."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


@triton.jit
def live_rows(live: tl.tensor, rows: tl.constexpr, bucket: tl.constexpr) -> tl.tensor:
    return rows if live is None else clamp(tl.load(live), 0, bucket) * (rows // bucket)


@triton.jit
def pick(options: tl.tuple, number: tl.tensor) -> tl.tensor:
    """`options[number]`, for a number that is known only at run time."""
    if options[0] is None:
        return None
    else:
        chosen = options[0]
        for at in tl.static_range(1, len(options)):
            chosen = tl.where(number == at, options[at], chosen)
        return chosen


@triton.jit
def load_unless(pointers: tl.tensor, inside: tl.tensor, whole: tl.constexpr) -> tl.tensor:
    """Zero where not `inside`. With `whole`, everything is."""
    return tl.load(pointers) if whole else tl.load(pointers, inside, 0.0)


@triton.jit
def converted(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """sm_80 has no fp8, which comes to it as uint8."""
    if values.dtype == tl.uint8:
        wide = values.to(tl.uint16)
        magnitude = wide & 0x7F
        # The largest magnitude is NaN, and the only one that carries into the exponent's top bit.
        bits = (magnitude | (magnitude + 1) & 0x80) << 7 | (wide & 0x80) << 8
        values = bits.to(tl.float16, bitcast=True) * 256.0
    return values.to(dtype)


@triton.jit
def computed_once(halves: tl.tensor) -> tl.tensor:
    """The same values. Triton would otherwise compute them again in each warp that multiplies by them."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [halves], halves.dtype, is_pure=False, pack=2)
